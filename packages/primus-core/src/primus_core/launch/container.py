"""The command line that runs a command in the experiment's container."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from primus_core.config.experiment import Experiment
from primus_core.config.launch import Container
from primus_core.files import cache_root
from primus_core.launch.environment import RDMA_DEVICES
from primus_core.launch.machine import find_machine
from primus_core.launch.place import INSIDE, SLURM_VARIABLES

_AMD_DEVICES = ("--device=/dev/kfd", "--device=/dev/dri", "--security-opt=seccomp=unconfined")
_GPU_FLAGS = {
    ("docker", "nvidia"): ("--gpus=all",),
    ("docker", "amd"): (*_AMD_DEVICES, "--group-add=video"),
    ("podman", "nvidia"): ("--device=nvidia.com/gpu=all",),
    ("podman", "amd"): (*_AMD_DEVICES, "--group-add=keep-groups"),
    ("apptainer", "nvidia"): ("--nv",),
    ("apptainer", "amd"): ("--rocm",),
}
# Set on each node when the job runs, so they are named whether or not they are set now.
_OF_THE_NODE = (
    *("NODE_RANK", "MASTER_ADDR", "MASTER_PORT", "SLURMD_NODENAME"),
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
)
_TUNING = (
    *("PRIMUS_", "NCCL_", "RCCL_", "GLOO_", "HSA_", "NVTE_", "TORCH_", "PYTORCH_", "TRITON_"),
    *("XLA_", "JAX_", "OMP_", "HF_", "WANDB_"),
)


def in_container(experiment: Experiment, container: Container, folder: Path, command: list[str]) -> list[str]:
    """Variables are passed by name, so that no secret stands in a script or in `ps`."""
    vendor = _vendor(experiment, container)
    gpus = _GPU_FLAGS[container.runtime, vendor] if vendor else ()
    mounts = [f"{path}:{path}" for path in _folders(experiment, folder)]
    mounts += [each if ":" in each else f"{each}:{each}" for each in container.mounts]
    cache = f"--env=PRIMUS_CACHE={cache_root()}"
    if container.runtime == "apptainer":
        # It keeps the caller's user, network and variables.
        flags = ["exec", *gpus, f"--pwd={Path.cwd()}", *(f"--bind={each}" for each in mounts), cache]
    else:
        names = [INSIDE, *_OF_THE_NODE, *(SLURM_VARIABLES if experiment.launch.mode == "slurm" else ())]
        names += sorted(name for name in os.environ if name.startswith(_TUNING) and name != "PRIMUS_CACHE")
        flags = ["run", "--rm", "--init", "--network=host", "--ipc=host", *gpus]
        # Rootless Podman may not raise a limit.
        flags += ["--ulimit=memlock=-1"] if container.runtime == "docker" else []
        flags += ["--device=/dev/infiniband"] if any(RDMA_DEVICES.glob("*")) else []
        flags += [f"--workdir={Path.cwd()}", *(f"--volume={each}" for each in mounts), cache]
        flags += [f"--env={name}" for name in dict.fromkeys([*names, *experiment.env])]
    return [container.runtime, *flags, *container.options, container.image, *command]


def _vendor(experiment: Experiment, container: Container) -> str | None:
    launch = experiment.launch
    if launch.device == "cpu":
        return None
    if container.vendor:
        return container.vendor
    if launch.mode == "slurm":
        raise experiment.error(
            "say whose GPUs the nodes have, with launch.container.vendor, or set launch.device to cpu",
            "launch.container.image",
        )
    return find_machine(experiment).vendor


def _folders(experiment: Experiment, folder: Path) -> list[Path]:
    """Each is mounted at its own path, so that the file's paths mean the same inside."""
    data, found = experiment.data, {Path.cwd(), folder, cache_root()}
    entries = [each if isinstance(each, str) else each.path for each in (*data.files, *data.eval_files)]
    for name in (*entries, data.cache, data.tokenizer, experiment.model.from_, experiment.checkpoint.from_):
        if name and name.startswith("/"):
            found.add(next(_literal_folders(Path(name))))
    kept = sorted(path for path in found if not any(parent in found for parent in path.parents))
    for path in kept:
        if path == Path("/") or ":" in str(path) or "," in str(path):
            problem = f"{path} cannot be mounted. Use a folder other than /, with no : or , in its name."
            raise experiment.error(problem, "launch.container.image")
    return kept


def _literal_folders(path: Path) -> Iterator[Path]:
    if path.is_dir():
        yield path
    yield from (each for each in path.parents if each.is_dir() or not glob.has_magic(str(each)))
