"""Starting a container with the devices of the node that it runs on.

`python -m primus_core.launch.devices VENDOR RUNTIME run ...` adds the flags and becomes the runtime. It runs
on each node, because the machine that submits a job has neither the nodes' GPUs nor their network cards.
"""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from primus_core.cluster.machine import VISIBLE, amd_cards, visible_gpus
from primus_core.errors import ConfigError, PrimusError
from primus_core.launch.slurm import in_allocation
from primus_core.plan import Machine

DEV = Path("/dev")


def device_flags(runtime: str, vendor: str) -> list[str]:
    """`vendor` is `nvidia`, `amd`, `auto`, or `none` for the CPU."""
    if vendor == "auto":
        vendor = (visible_gpus() or Machine("cpu")).vendor or "none"
    if runtime == "apptainer":  # it stays in the job's cgroup, and keeps the caller's /dev and variables
        return {"nvidia": ["--nv"], "amd": ["--rocm"]}.get(vendor, [])
    flags = [f"--device={DEV / 'infiniband'}"] if (DEV / "infiniband").exists() else []
    if vendor == "none":
        return flags
    # Slurm's limits do not reach a daemon's containers, so each gets the job's own GPUs, numbered from 0.
    own = _slurm_gpus()
    flags += [] if own else [f"--env={name}" for name in VISIBLE]
    return [*flags, *(_nvidia(runtime, own) if vendor == "nvidia" else _amd(runtime, bool(own)))]


def _slurm_gpus() -> list[str]:
    """By their numbers on the node. Empty outside Slurm, and where it does not allocate GPUs."""
    given = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS")
    if not given:
        if in_allocation() and not visible_gpus():
            raise ConfigError("Slurm gave this job no GPU. Set launch.processes to the number for each node.")
        return []
    for name in VISIBLE:
        if os.environ.get(name, given).count(",") < given.count(","):
            raise ConfigError(f"{name} hides some of the job's GPUs. For a container, set it under `env`.")
    return given.split(",")


def _nvidia(runtime: str, own: list[str]) -> list[str]:
    if runtime == "podman":
        return [f"--device=nvidia.com/gpu={each}" for each in own or ["all"]]
    # Docker reads the value as CSV, so a list needs quotes of its own.
    return [f'--gpus="device={",".join(own)}"' if own else "--gpus=all"]


def _amd(runtime: str, only_visible: bool) -> Iterator[str]:
    cards = [DEV / "dri" / f"renderD{card['drm_render_minor']}" for card in amd_cards()]
    yield from (f"--device={path}" for path in (DEV / "kfd", *(cards if only_visible else [DEV / "dri"])))
    yield "--security-opt=seccomp=unconfined"
    # By number, because `render` has another in the image, or none.
    groups = {str(path.stat().st_gid) for path in (DEV / "kfd", *cards)}
    yield from (
        f"--group-add={each}" for each in (sorted(groups) if runtime == "docker" else ["keep-groups"])
    )


def main(vendor: str, runtime: str, verb: str, *rest: str) -> None:
    flags = device_flags(runtime, vendor)
    terminal = any(re.fullmatch(r"--tty|-i?ti?", word) for word in rest)  # which must stay its input
    if runtime != "apptainer" and not terminal:
        # SIGKILL ends the client and not the container, but the daemon then closes the container's input.
        # The client holds both ends of this pipe, so nothing else closes it.
        reader, writer = os.pipe()
        os.dup2(reader, 0)
        os.set_inheritable(writer, True)
        flags += ["--interactive", "--env=_PRIMUS_ENDS_WITH_STDIN=1"]
    os.execvp(runtime, [runtime, verb, *flags, *rest])


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (PrimusError, OSError) as error:
        print(f"error: cannot start {sys.argv[2]} on {os.uname().nodename}: {error}", file=sys.stderr)
        sys.exit(getattr(error, "exit_code", 1))
