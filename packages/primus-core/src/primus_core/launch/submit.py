"""Handing a command to Slurm or a container, which then runs it on each node.

It gets the resolved experiment as a file. A queued job is therefore safe from later edits, and none of the
user's settings passes through a shell.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import uuid
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from primus_core.backends.registry import find_backend, require_backend
from primus_core.cluster.launcher import INSIDE, slurm_tasks, under_torchrun
from primus_core.config.experiment import Experiment
from primus_core.config.phases import each_phase
from primus_core.config.secrets import is_credential, stored_value, take_private
from primus_core.errors import PrimusError
from primus_core.files import cache_root, shown, write_whole
from primus_core.launch import slurm
from primus_core.launch.container import in_container
from primus_core.launch.folder import choose_folder
from primus_core.launch.planning import make_request
from primus_core.loading.writer import store, to_yaml
from primus_core.plan import Machine
from primus_core.settings.dotted import with_settings
from primus_core.settings.variables import SUBMITTED, referenced


@dataclass(frozen=True)
class Job:
    command: list[str]
    program: str
    """What the command needs on this machine's PATH."""
    experiment: Experiment
    file: Path
    """Where the job reads the experiment. Its batch script, if any, stands beside it."""
    script: str | None
    env: dict[str, str]
    log: str = "slurm-{}.log"

    def describe(self) -> str:
        variables = "".join(f"export {name}=...\n" for name in self.env if name != INSIDE)
        script = f"# {self.file.with_suffix('.sh')}\n{self.script}\n" if self.script else ""
        files = f"# {self.file}\n{to_yaml(self.experiment)}\n{script}"
        return f"{files}# The command\n{variables}{INSIDE}=1 {shlex.join(self.command)}"

    def run(self) -> int:
        if not shutil.which(program := self.program):
            raise PrimusError(f"{program} is not on PATH. --dry-run shows what it would be asked to run.")
        cache_root().mkdir(parents=True, exist_ok=True)  # or Docker would make it, for root
        store(self.file, partial(to_yaml, self.experiment))
        if self.script:
            write_whole(self.file.with_suffix(".sh"), self.script)
        env = os.environ | self.env
        if program != "sbatch":
            # Signals and the exit code then need no passing on.
            sys.stdout.flush()
            os.execvpe(self.command[0], self.command, env)
        with subprocess.Popen(self.command, env=env, stdout=subprocess.PIPE, text=True) as sbatch:
            assert sbatch.stdout
            if not (number := sbatch.stdout.readline().strip().partition(";")[0]):
                raise PrimusError("Slurm refused the job, for the reason above")
            log = self.file.with_name(self.log.format(number))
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
        for each in each_phase(_with_allocation(experiment)):
            backend.plan(make_request(each, backend, machine, folder))
    job = make_job(experiment, folder, ["train"])
    for note in experiment._notes:  # the resolved file no longer gives rise to them
        print(f"note: {note}", file=sys.stderr)
    if dry_run:
        print(job.describe())
        return 0
    return job.run()


def make_job(experiment: Experiment, folder: Path, words: list[str], *, attached: bool = False) -> Job:
    """`words` is the subcommand with its flags. With `attached`, its output comes here and not to a log."""
    experiment = _with_allocation(experiment).model_copy(update={"output": str(folder)})
    launch, with_slurm, script = experiment.launch, _needs_slurm(experiment), None
    file, command, env = _on_a_node(experiment, folder, words)
    if with_slurm and slurm.in_allocation():
        command = slurm.srun(experiment, command)
    elif with_slurm and attached:
        command = slurm.salloc(experiment, slurm.srun(experiment, command))
    elif with_slurm:
        script = slurm.batch_script(slurm.srun(experiment, command))
        command = slurm.sbatch(experiment, folder, file.with_suffix(".sh"))
    program = launch.container.runtime if launch.container and not with_slurm else command[0]
    return Job(command, program, experiment, file, script, env)


def make_array_job(experiment: Experiment, words: list[str], tasks: int) -> Job:
    """Each task takes the cores of one node and no GPU, and is told its share with `--part`."""
    folder = choose_folder(experiment)
    experiment = experiment.model_copy(update={"output": str(folder)})
    on_cpus = with_settings(experiment, {"launch.nodes": 1, "launch.device": "cpu"})
    file, command, env = _on_a_node(on_cpus, folder, words)
    submit = slurm.sbatch_array(on_cpus, folder, file.with_suffix(".sh"), tasks)
    return Job(submit, "sbatch", experiment, file, slurm.array_script(command, tasks), env, "slurm-{}_*.log")


def _on_a_node(
    experiment: Experiment, folder: Path, words: list[str]
) -> tuple[Path, list[str], dict[str, str]]:
    """The job's file, the command that reads it, and that command's variables."""
    file, container = folder / "logs" / f"job-{uuid.uuid4().hex[:8]}.yaml", experiment.launch.container
    python = "python3" if container else sys.executable
    command, env = [python, "-P", "-m", "primus_core", *words, str(file)], _variables(experiment)
    if container:
        command, private = in_container(experiment, container, folder, command, env)
        env |= private
    return file, command, env


def _variables(experiment: Experiment) -> dict[str, str]:
    """What the job's file leaves out: credentials, and the values of the variables that it refers to."""
    launch = experiment.launch
    exported = take_private(launch.slurm.options, commas=True)[1]
    given = experiment.env | exported
    if container := launch.container:
        given |= take_private(container.options, commas=container.runtime == "apptainer")[1]
    credentials = {name: value for name, value in given.items() if is_credential(name, value)}
    referred = {name: os.environ.get(name) for name in referenced(to_yaml(experiment, stored_value))}
    values = {SUBMITTED: json.dumps(referred | credentials)} if referred else {}
    return exported | credentials | values | {INSIDE: "1"}


def _needs_slurm(experiment: Experiment) -> bool:
    return experiment.launch.mode == "slurm" and slurm_tasks() <= 1 and not under_torchrun()


def _with_allocation(experiment: Experiment) -> Experiment:
    """Unless told otherwise, a run takes every node of the allocation that it is in."""
    told = experiment.origin("launch.nodes") or "NNODES" in os.environ
    if told or not (_needs_slurm(experiment) and slurm.in_allocation()):
        return experiment
    return with_settings(experiment, {"launch.nodes": int(os.environ.get("SLURM_JOB_NUM_NODES", "1"))})
