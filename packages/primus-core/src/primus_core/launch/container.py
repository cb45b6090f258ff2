"""The command line that runs a command in the experiment's container."""

import getpass
import glob
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from primus_core.cluster.launcher import JOB_VARIABLES, SLURM_VARIABLES
from primus_core.config.experiment import Experiment
from primus_core.config.launch import Container
from primus_core.config.secrets import STORAGE_VARIABLES, take_private
from primus_core.files import cache_root, is_url
from primus_core.loading.assemble import PATHS_OR_IDS, takes_paths
from primus_core.settings.dotted import flatten

_FORWARDED = (
    *("PRIMUS_", "NCCL_", "RCCL_", "GLOO_", "HSA_", "NVTE_", "TORCH_", "PYTORCH_", "TRITON_"),
    *("XLA_", "JAX_", "OMP_", "HF_", "MLFLOW_", "WANDB_"),
)

type Mount = tuple[Path, Path, str]
"""Outside, inside, and a suffix such as `:ro`."""


def in_container(
    experiment: Experiment, container: Container, folder: Path, command: list[str], passed: Iterable[str]
) -> tuple[list[str], dict[str, str]]:
    """The command, and the variables to run it with. `passed` names others that it will have.

    Variables are passed by name, so that no private value stands in a script or in `ps`.
    """
    apptainer = container.runtime == "apptainer"
    options, private = take_private(container.options, commas=apptainer)
    mounts = _mounts(experiment, container, folder)
    volumes = [f"{outside}:{inside}{suffix}" for outside, inside, suffix in mounts]
    values = {"PRIMUS_CACHE": str(cache_root())} | _hub_cache(experiment, mounts)
    if apptainer:
        # It keeps the caller's user, network and variables.
        flags = ["exec", f"--pwd={Path.cwd()}", *(f"--bind={each}" for each in volumes)]
        private = {f"APPTAINERENV_{name}": value for name, value in private.items()}
    else:
        values |= _user(options)
        names = [*passed, *private, *JOB_VARIABLES]
        names += SLURM_VARIABLES if experiment.launch.mode == "slurm" else ()
        forwarded = _FORWARDED + (STORAGE_VARIABLES if any(map(is_url, _locations(experiment))) else ())
        names += sorted(name for name in os.environ if name.startswith(forwarded))
        flags = ["run", "--rm", "--init", "--network=host", "--ipc=host"]
        # Rootless Podman may not raise a limit.
        flags += ["--ulimit=memlock=-1"] if container.runtime == "docker" else []
        flags += [f"--workdir={Path.cwd()}", *(f"--volume={each}" for each in volumes)]
        flags += [f"--env={name}" for name in dict.fromkeys(names) if name not in values]
    flags += [f"--env={name}={value}" for name, value in values.items() if name not in private]
    vendor = "none" if experiment.launch.device == "cpu" else container.vendor or "auto"
    on_the_node = [sys.executable, "-P", "-m", "primus_core.launch.devices", vendor]
    return [*on_the_node, container.runtime, *flags, *options, container.image, *command], private


def _user(options: list[str]) -> dict[str, str]:
    """An image knows no name or home for a bare user id, and PyTorch and Triton name their caches by them."""
    if not re.search(r"(^| )(--user[= ]|-u[= ]?)[1-9]", " ".join(options)):
        return {}
    return {"USER": getpass.getuser(), "HOME": str(cache_root() / "home")}


def _hub_cache(experiment: Experiment, mounts: list[Mount]) -> dict[str, str]:
    """Where a mount shows this user's Hugging Face cache. The image has a home folder of its own."""
    from huggingface_hub import constants

    options = experiment.launch.container.options if experiment.launch.container else ()
    if any(name in " ".join([*experiment.env, *options]) for name in ("HF_HOME", "HF_HUB_CACHE")):
        return {}
    return {
        name: str(inside / path.relative_to(outside))
        for name in ("HF_HOME", "HF_HUB_CACHE")
        for outside, inside, _ in mounts
        if (path := Path(getattr(constants, name))).is_relative_to(outside)
    }


def _mounts(experiment: Experiment, container: Container, folder: Path) -> list[Mount]:
    asked: list[Mount] = []
    for each in container.mounts:
        outside, *rest = each.split(":")
        inside = rest.pop(0) if rest and rest[0].startswith("/") else outside
        asked.append((Path(outside), Path(inside), "".join(f":{mode}" for mode in rest)))
    named = list(_named_folders(experiment))
    linked = [
        link
        for outside, inside, _ in (*asked, *((p, p, "") for p in named))
        for link in _blobs(outside, inside)
    ]
    # The experiment's own are at their own paths, so that the file's paths mean the same inside.
    own = {Path.cwd(), folder, cache_root(), *named}
    kept = sorted(path for path in own if not own.intersection(path.parents))
    for path in kept:
        if path == Path("/") or ":" in str(path) or "," in str(path):
            problem = f"{path} cannot be mounted. Use a folder other than /, with no : or , in its name."
            raise experiment.error(problem, "launch.container.image")
    mounts = [*((path, path, "") for path in kept), *asked]
    mounts += [each for each in linked if not any(each[1].is_relative_to(inside) for _, inside, _ in mounts)]
    return list({mount[1]: mount for mount in mounts}.values())  # Docker refuses two mounts at one place


def _locations(experiment: Experiment) -> list[str]:
    """The paths, URLs and ids of the experiment's inputs."""
    layers = [
        flatten(experiment.to_dict() | {"output": None}),
        *(phase.settings for phase in experiment.phases),
    ]
    given = [
        value or []
        for values in layers
        for key, value in values.items()
        if takes_paths(key) or key in PATHS_OR_IDS
    ]
    entries = [each for value in given for each in (value if isinstance(value, list) else [value])]
    return [each if isinstance(each, str) else each["path"] for each in entries]


def _named_folders(experiment: Experiment) -> Iterator[Path]:
    """The folders of the experiment's inputs, and those that their symbolic links lead to."""
    for path in filter(Path.is_absolute, map(Path, _locations(experiment))):
        yield (
            path
            if path.is_dir()
            else next(p for p in path.parents if p.is_dir() or not glob.has_magic(str(p)))
        )
        for link in path.iterdir() if path.is_dir() else [path]:
            if link.is_symlink() and link.exists():
                yield link.resolve() if link.is_dir() else link.resolve().parent


def _blobs(outside: Path, inside: Path) -> Iterator[Mount]:
    """The files of a Hub snapshot are relative links into a folder beside `snapshots`."""
    real = outside.resolve()
    for parent in real.parents:
        if parent.name == "snapshots" and (blobs := parent.with_name("blobs")).is_dir():
            yield blobs, Path(os.path.normpath(inside / os.path.relpath(blobs, real))), ":ro"
