"""Handing a command to Slurm or a container, which then runs it on each node.

It gets the resolved experiment as a file. A queued job is therefore safe from later edits, and none of the
user's settings passes through a shell.
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from primus_core.backend.plan import Machine
from primus_core.backend.registry import find_backend, require_backend
from primus_core.config.experiment import Experiment
from primus_core.config.secrets import is_secret
from primus_core.config.writer import to_yaml
from primus_core.errors import PrimusError
from primus_core.files import cache_root, shown, write_whole
from primus_core.launch import slurm
from primus_core.launch.container import in_container
from primus_core.launch.place import INSIDE, slurm_tasks, under_torchrun, with_launch
from primus_core.launch.planning import make_request


@dataclass(frozen=True)
class Job:
    command: list[str]
    files: dict[Path, str]
    env: dict[str, str]
    folder: Path

    def describe(self) -> str:
        variables = "".join(f"export {name}=...\n" for name in self.env if name != INSIDE)
        files = "".join(f"# {path}\n{text}\n" for path, text in self.files.items())
        return f"{files}# The command\n{variables}{INSIDE}=1 {shlex.join(self.command)}"

    def run(self) -> int:
        if not shutil.which(program := self.command[0]):
            raise PrimusError(f"{program} is not on PATH. --dry-run shows what it would be asked to run.")
        cache_root().mkdir(parents=True, exist_ok=True)  # or Docker would make it, for root
        for path, text in self.files.items():
            write_whole(path, text)
        env = os.environ | self.env
        if program != "sbatch":
            # Signals and the exit code then need no passing on.
            sys.stdout.flush()
            os.execvpe(program, self.command, env)
        with subprocess.Popen(self.command, env=env, stdout=subprocess.PIPE, text=True) as sbatch:
            assert sbatch.stdout
            if not (number := sbatch.stdout.readline().strip().partition(";")[0]):
                raise PrimusError("Slurm refused the job, for the reason above")
            log = self.folder / "logs" / f"slurm-{number}.log"
            print(f"Submitted job {number}. Its output goes to {shown(log)}", flush=True)
        return sbatch.returncode


def runs_elsewhere(experiment: Experiment) -> bool:
    launch = experiment.launch
    return INSIDE not in os.environ and (launch.container is not None or _needs_slurm(experiment))


def submit_training(experiment: Experiment, folder: Path, *, dry_run: bool) -> int:
    # A mistake should show now, not after hours in a queue. The engine may be only in the container.
    launch = experiment.launch
    backend = (find_backend if launch.container else require_backend)(experiment.backend)
    if backend and (launch.processes or launch.device == "cpu"):
        machine = Machine("cpu") if launch.device == "cpu" else Machine("gpu", name="GPU")
        backend.plan(make_request(_with_allocation(experiment), backend, machine, folder))
    job = make_job(experiment, folder, ["train"])
    for note in experiment._notes:  # the resolved file no longer gives rise to them
        print(f"note: {note}", file=sys.stderr)
    if dry_run:
        print(job.describe())
        return 0
    return job.run()


def make_job(experiment: Experiment, folder: Path, words: list[str], *, attached: bool = False) -> Job:
    """`words` is the subcommand with its flags. With `attached`, its output comes here and not to a log."""
    experiment = _with_allocation(experiment)
    launch, with_slurm = experiment.launch, _needs_slurm(experiment)
    text = to_yaml(experiment.model_copy(update={"output": str(folder)}))
    stem = folder / "logs" / f"job-{hashlib.sha256((text + words[0]).encode()).hexdigest()[:8]}"
    files = {stem.with_suffix(".yaml"): text}
    python = "python3" if launch.container else sys.executable
    command = [python, "-P", "-m", "primus_core", *words, str(stem.with_suffix(".yaml"))]
    if launch.container:
        command = in_container(experiment, launch.container, folder, command)
    if with_slurm and slurm.in_allocation():
        command = slurm.srun(experiment, command)
    elif with_slurm and attached:
        command = slurm.salloc(experiment, slurm.srun(experiment, command))
    elif with_slurm:
        files[stem.with_suffix(".sh")] = slurm.batch_script(slurm.srun(experiment, command))
        command = slurm.sbatch(experiment, folder, stem.with_suffix(".sh"))
    secrets = {name: value for name, value in experiment.env.items() if is_secret(name, value)}
    return Job(command, files, secrets | {INSIDE: "1"}, folder)


def _needs_slurm(experiment: Experiment) -> bool:
    return experiment.launch.mode == "slurm" and slurm_tasks() <= 1 and not under_torchrun()


def _with_allocation(experiment: Experiment) -> Experiment:
    """Unless told otherwise, a run takes every node of the allocation that it is in."""
    told = experiment.origin("launch.nodes") or "NNODES" in os.environ
    if told or not (_needs_slurm(experiment) and slurm.in_allocation()):
        return experiment
    return with_launch(experiment, nodes=int(os.environ.get("SLURM_JOB_NUM_NODES", "1")))
