"""This launcher's rank in a job: from torchrun's variables, else Slurm's, else alone.

A job has one launcher on each node, or one for each rank where torchrun or srun has made the ranks.
"""

import ipaddress
import os
import re
from dataclasses import dataclass

from primus_core.config.experiment import Experiment
from primus_core.errors import ConfigError
from primus_core.settings.dotted import with_settings

# Set for the command that Slurm or a container runs, whose file already holds the job's size.
INSIDE = "_PRIMUS_INSIDE"
# These are set on each node when the job runs, so a container gets them whether or not they are set now.
JOB_VARIABLES = ("NODE_RANK", "MASTER_ADDR", "MASTER_PORT", "SLURMD_NODENAME")
SLURM_VARIABLES = tuple(
    f"SLURM_{name}"
    for name in (
        *("JOB_ID", "STEP_ID", "PROCID", "LOCALID"),
        *("STEP_NUM_TASKS", "STEP_NUM_NODES", "STEP_NODELIST", "STEP_TASKS_PER_NODE"),
    )
)
# Slurm numbers the batch script and salloc's shell from here up.
_SPECIAL_STEPS = 0xFFFFFFF0


@dataclass(frozen=True)
class Launcher:
    index: int = 0
    """Which of the job's launchers this is. The first leads."""
    count: int = 1
    master: str = "127.0.0.1"
    port: int = 29500
    local_rank: int | None = None
    """Set when this launcher stands for a single rank: which of the visible GPUs is its own."""


def is_loopback(host: str) -> bool:
    """Without asking a name server. Debian gives a machine's own name a loopback address too."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def master_is_local() -> bool:
    """Whether the nodes of this job can only be launchers on one machine."""
    return is_loopback(_master() or "")


def sized(experiment: Experiment) -> Experiment:
    """The experiment with the nodes and processes that the environment gives it."""
    if INSIDE not in os.environ:
        experiment = _prefer(experiment, "nodes", "NNODES", "PET_NNODES")
        experiment = _prefer(experiment, "processes", "GPUS_PER_NODE")
    if under_torchrun():
        world = _number("WORLD_SIZE", least=1)
        each = _number("LOCAL_WORLD_SIZE", least=1, default=max(world // experiment.launch.nodes, 1))
        if world % each:
            raise ConfigError(f"{world} ranks do not divide into nodes of {each}. Give every node as many.")
        return _require(experiment, "torchrun", nodes=world // each, processes=each)
    if slurm_tasks() > 1:
        nodes = _number("SLURM_STEP_NUM_NODES", least=1)
        if "," in (spread := os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
            raise ConfigError(
                f"srun spread its tasks as {spread}. Give every node as many: --ntasks-per-node."
            )
        each = slurm_tasks() // nodes
        return _require(experiment, "srun", nodes=nodes, **({"processes": each} if each > 1 else {}))
    return experiment


def find_launcher(experiment: Experiment) -> Launcher:
    """`experiment` has been through `sized`."""
    nodes, port, local_rank = experiment.launch.nodes, Launcher.port, None
    master = _master()
    if experiment.launch.only_rank is not None:
        return Launcher()
    if under_torchrun():
        index, launchers, local_rank = _number("RANK"), _number("WORLD_SIZE"), _number("LOCAL_RANK")
    elif slurm_tasks() > 1:
        index, launchers = _number("SLURM_PROCID"), slurm_tasks()
        if launchers > nodes:
            local_rank = 0 if tasks_with_one_gpu() else _number("SLURM_LOCALID")
        master = master or first_host(os.environ["SLURM_STEP_NODELIST"])
        port = 20000 + _number("SLURM_JOB_ID") % 10000  # jobs that share a node each get their own
    elif name := _first_set("NODE_RANK", "PET_NODE_RANK"):
        index, launchers = _number(name), nodes
    elif nodes == 1:
        return Launcher()
    else:
        raise experiment.error(
            f"{nodes} nodes need `launch.mode: slurm`, or this command on each of them with NODE_RANK and "
            "MASTER_ADDR set.",
            "launch.nodes",
        )
    if index >= launchers:
        raise ConfigError(
            f"this is number {index} in a job of {launchers}, and NODE_RANK and RANK count from 0"
        )
    if launchers == 1:
        return Launcher()
    if not master:
        raise ConfigError("MASTER_ADDR is not set. Set it to the address of node 0, on every node.")
    name = _first_set("MASTER_PORT", "PET_MASTER_PORT")
    if name and (port := _number(name, least=1)) >= 2**16:
        raise ConfigError(f"{name}: expected a port up to 65535, got {port}")
    return Launcher(index, launchers, master, port, local_rank)


def under_torchrun() -> bool:
    # A Kubernetes PyTorchJob sets the first two on each pod, and leaves it to us to start the ranks.
    return all(os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))


def slurm_tasks() -> int:
    """How many copies of this command srun started; 0 outside a job step."""
    step = os.environ.get("SLURM_STEP_ID", "")
    in_step = step.isdecimal() and int(step) < _SPECIAL_STEPS
    return _number("SLURM_STEP_NUM_TASKS", default=0) if in_step else 0


def tasks_with_one_gpu() -> int:
    """How many tasks share this node, if srun has bound each to a GPU of its own; else 0."""
    if under_torchrun() or slurm_tasks() <= 1:
        return 0
    each = slurm_tasks() // _number("SLURM_STEP_NUM_NODES", least=1)
    visible = os.environ.get(_first_set("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES") or "", ",")
    enough = os.environ.get("SLURM_GPUS_PER_TASK") or _number("SLURM_GPUS_ON_NODE", default=0) >= each
    return each if each > 1 and enough and "," not in visible else 0


def first_host(hosts: str) -> str:
    """`gpu008` of `gpu[008-010],login2`. A container has no `scontrol` to ask."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def _prefer(experiment: Experiment, key: str, *names: str) -> Experiment:
    """A variable is stronger than the file, and weaker than the command line."""
    name, origin = _first_set(*names), experiment.origin(f"launch.{key}")
    if not name or origin == "command line":
        return experiment
    value, before = _number(name, least=1), getattr(experiment.launch, key)
    experiment = with_settings(experiment, {f"launch.{key}": value})
    if origin and before not in (value, None):
        experiment._notes = [*experiment._notes, f"{name}={value} replaces launch.{key} {before} ({origin})"]
    return experiment


def _require(experiment: Experiment, starter: str, **facts: int) -> Experiment:
    for key, value in facts.items():
        if experiment.origin(f"launch.{key}") and getattr(experiment.launch, key) not in (value, None):
            problem = f"{starter} started this job with {value}. Make the two agree, or leave this out."
            raise experiment.error(problem, f"launch.{key}")
    return with_settings(experiment, {f"launch.{key}": value for key, value in facts.items()})


def _master() -> str | None:
    # Kubeflow Trainer sets only the second.
    return os.environ.get("MASTER_ADDR") or os.environ.get("PET_MASTER_ADDR")


def _first_set(*names: str) -> str | None:
    return next((name for name in names if os.environ.get(name)), None)


def _number(name: str, *, least: int = 0, default: int | None = None) -> int:
    text = os.environ.get(name, "")
    if not text and default is not None:
        return default
    if not text.isdecimal() or int(text) < least:
        raise ConfigError(f"{name}: expected a whole number from {least} up, got {text!r}")
    return int(text)
