"""Slurm's command lines, and the batch script.

Settings go on command lines and never into `#SBATCH` lines, which have no safe way to quote.
"""

import os
import shlex
from pathlib import Path

from primus_core.config.experiment import Experiment
from primus_core.config.secrets import take_private
from primus_core.launch.progress import REQUEUE


def in_allocation() -> bool:
    return "SLURM_JOB_ID" in os.environ


def srun(experiment: Experiment, command: list[str]) -> list[str]:
    """One launcher on each node."""
    nodes, cpus = experiment.launch.nodes, experiment.launch.slurm.cpus
    flags = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--export=ALL", "--input=none"]
    # The launchers end together by themselves, and Ctrl-C should reach them at the first press.
    flags += ["--kill-on-bad-exit=0", "--wait=120", "--disable-status", "--quiet"]
    flags += [f"--cpus-per-task={cpus}"] if cpus else ["--whole", "--cpu-bind=none"]
    # A shell that srun started holds the resources that this step needs.
    flags += ["--overlap"] if "SLURM_STEP_ID" in os.environ else []
    return ["srun", *flags, *command]


def salloc(experiment: Experiment, step: list[str]) -> list[str]:
    return ["salloc", "--job-name=primus", *_resources(experiment), *step]


def sbatch(experiment: Experiment, folder: Path, script: Path) -> list[str]:
    job = experiment.launch.slurm
    flags = [f"--signal=USR1@{job.save_before}"] if job.save_before else []
    return _sbatch(experiment, folder, script, "%j", flags)


def sbatch_array(experiment: Experiment, folder: Path, script: Path, tasks: int) -> list[str]:
    return _sbatch(experiment, folder, script, "%A_%a", [f"--array=0-{tasks - 1}"])


def _sbatch(experiment: Experiment, folder: Path, script: Path, log: str, more: list[str]) -> list[str]:
    logs = str(folder / "logs")
    if "\\" in logs:
        raise experiment.error("Slurm cannot write to a folder with a backslash in its name", "output")
    flags = [f"--job-name={folder.name}", f"--output={logs.replace('%', '%%')}/slurm-{log}.log"]
    flags += ["--open-mode=append", "--export=ALL", "--parsable", "--requeue", *more]
    flags += ["--wait"] if experiment.launch.slurm.wait else []
    return ["sbatch", *flags, *_resources(experiment), str(script)]


def _resources(experiment: Experiment) -> list[str]:
    launch, job = experiment.launch, experiment.launch.slurm
    named = {"nodes": launch.nodes, "ntasks-per-node": 1, "cpus-per-task": job.cpus}
    named |= job.model_dump(include={"partition", "account", "time", "exclude"})
    named["gpus-per-node"] = launch.processes if launch.device != "cpu" else None
    flags = [f"--{name}={value}" for name, value in named.items() if value]
    if not job.cpus:
        # A whole node still comes with only the default share of its memory. Slurm takes one such option.
        sized = any(each.startswith(("--mem=", "--mem-per-")) for each in job.options)
        flags += ["--exclusive", *([] if sized else ["--mem=0"])]
    return [*flags, *take_private(job.options, commas=True)[0]]


def array_script(command: list[str], tasks: int) -> str:
    return f'#!/bin/sh\nexec {shlex.join(command)} --part "$SLURM_ARRAY_TASK_ID/{tasks}"\n'


def batch_script(step: list[str]) -> str:
    return f"""#!/bin/sh
{shlex.join(step)}
status=$?
if [ "$status" -eq {REQUEUE} ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
"""
