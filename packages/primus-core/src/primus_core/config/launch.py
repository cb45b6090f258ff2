"""The `launch` section of an experiment."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from primus_core.settings.section import Conflict, Count, Listed, Section, Size

Words = Annotated[tuple[str, ...], Listed]
# A time-out that suits a step may not suit compiling, or reading a large checkpoint.
START_SECONDS = 1800
# The longest whose milliseconds fit in 32 bits, as the engines' clocks need.
_LONGEST_SECONDS = 24 * 86400


class Slurm(Section):
    """The job that `mode: slurm` submits."""

    partition: str | None = None
    """The partition. Default: the cluster's."""
    account: str | None = None
    """The account to charge."""
    time: str | None = None
    """The time limit as Slurm writes it, such as `4:00:00` or `2-00`."""
    cpus: Size | None = None
    """Cores on each node. Default: whole nodes."""
    exclude: str | None = None
    """Nodes to avoid, such as `gpu[003,017]`. `primus preflight` prints such a list."""
    save_before: Annotated[Count, Field(lt=2**16)] = 300
    """Seconds before the time limit at which the job saves and goes back in the queue; 0 turns that off."""
    wait: bool = False
    """Return when the job has ended, with its exit code."""
    options: Words = ()
    """More arguments for `sbatch`, such as `--qos=high`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.time and not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}|(?i:unlimited|infinite)", self.time):
            raise Conflict(f"expected minutes, H:MM:SS or D-HH:MM:SS, got {self.time!r}", "time")
        if self.time and self.time[0].isdigit() and 0 < _seconds(self.time) <= self.save_before:
            problem = f"the job would stop as soon as it starts. Lower save_before ({self.save_before} s)."
            raise Conflict(problem, "time")
        if bare := [number for number, each in enumerate(self.options, 1) if not each.startswith("-")]:
            raise Conflict(f"expected each option as --name=value, and entry {bare[0]} is not", "options")
        return self


def _seconds(time: str) -> int:
    """Slurm reads M, M:S and H:M:S, and after `D-` it reads H, H:M and H:M:S."""
    days, _, clock = time.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


class Container(Section):
    """The container that each node trains in."""

    image: str
    """An image in which `python3` has primus-core and the backend."""
    runtime: Literal["docker", "podman", "apptainer"] = "docker"
    """The program that runs the image."""
    vendor: Literal["nvidia", "amd"] | None = None
    """Whose GPUs to pass in. Default: those that each node has."""
    mounts: Words = ()
    """More folders, each as `/path` or `/outside:/inside[:ro]`. The experiment's own are always mounted."""
    options: Words = ()
    """More arguments for the runtime, placed before the image."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.image or self.image.startswith("-"):
            raise Conflict(f"expected the name of an image, got {self.image!r}", "image")
        if relative := [each for each in self.mounts if not each.startswith("/")]:
            raise Conflict(f"expected an absolute path, got {relative[0]!r}", "mounts")
        return self


class Launch(Section):
    """Where the ranks run."""

    mode: Literal["local", "slurm"] = "local"
    """`local` starts this machine's ranks. `slurm` submits a job, or uses the allocation that it is in."""
    processes: Size | None = None
    """Ranks on each node. Default: the GPUs found, else the fewest that the layout needs."""
    nodes: Size = 1
    """Number of machines. They must all see `output`."""
    device: Literal["auto", "gpu", "cpu"] = "auto"
    """`auto` takes GPUs when there are any."""
    restarts: Count = 0
    """Times to start again from the last checkpoint after a rank dies, hangs or raises."""
    hang_timeout: Count = 1800
    """Seconds with no step, evaluation or save after which the ranks count as hung; 0 waits for ever."""
    join_timeout: Size = 600
    """Seconds to wait before a start for a node that is missing, or has stopped preparing its data."""
    only_rank: Count | None = None
    """Run just this rank of the layout, on one device, to try its memory and start-up. Its losses mean nothing."""
    slurm: Slurm = Field(default_factory=Slurm)
    container: Container | None = None

    @property
    def engine_timeout(self) -> int:
        """Seconds for every store, collective and barrier: long enough that `hang_timeout` ends a wait first."""
        return min(2 * max(self.hang_timeout or _LONGEST_SECONDS, START_SECONDS), _LONGEST_SECONDS)
