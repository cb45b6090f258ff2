"""Starting the ranks on this machine."""

import ctypes
import fcntl
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

from primus_core.cluster.launcher import Launcher
from primus_core.config.launch import Launch
from primus_core.config.secrets import make_private, withheld
from primus_core.plan import Plan

# Tells a rank which launcher watches it.
LAUNCHER = "_PRIMUS_LAUNCHER"
_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """Have the kernel end this process when its parent ends, even by `kill -9`."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def die_with_stdin() -> None:
    """Have the kernel end this process, by SIGIO, when the other end of its standard input closes."""
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, fcntl.fcntl(0, fcntl.F_GETFL) | os.O_ASYNC)
    if select.select([0], [], [], 0)[0]:  # closed already
        signal.raise_signal(signal.SIGIO)


def process_count(plan: Plan) -> int:
    """On each node."""
    return 1 if plan.start == "host" or plan.only_rank is not None else plan.layout.world_size // _nodes(plan)


def total_processes(plan: Plan) -> int:
    return process_count(plan) * _nodes(plan)


def launcher_variables(plan: Plan, launcher: Launcher) -> dict[str, str]:
    """Tells `start_workers`, through its `env`, where in a job of several launchers it stands."""
    if launcher.count == 1:
        return {}
    names = {LAUNCHER: launcher.index, "MASTER_ADDR": launcher.master, "MASTER_PORT": launcher.port}
    if launcher.count == total_processes(plan):
        names |= {"RANK": launcher.index, "WORLD_SIZE": launcher.count}
        names |= {"LOCAL_RANK": launcher.local_rank or 0, "LOCAL_WORLD_SIZE": process_count(plan)}
    return {name: str(value) for name, value in names.items()}


def start_workers(plan: Plan, plan_file: Path, scratch: Path, env: dict[str, str]) -> subprocess.Popen[bytes]:
    # -P keeps a stray `torch.py` in the working folder out of the workers' imports.
    command = [sys.executable, "-P", "-u", "-m", "primus_core.launch.worker", str(plan_file)]
    seconds = Launch.model_validate(plan.experiment["launch"]).engine_timeout
    if LAUNCHER not in env:
        command.append(str(scratch / "ranks"))
        env = env | {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", LAUNCHER: "0"}
        env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        # A file, because torchrun's TCP store listens on every interface.
        rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint={scratch / 'agent'}"]
        rendezvous += [f"--rdzv-conf=store_type=file,join_timeout={seconds}", "--local-addr=127.0.0.1"]
    elif "RANK" not in env:
        rendezvous = [
            f"--nnodes={_nodes(plan)}",
            f"--node-rank={env[LAUNCHER]}",
            f"--rdzv-conf=timeout={seconds}",
        ]
        rendezvous += [f"--master-addr={env['MASTER_ADDR']}", f"--master-port={env['MASTER_PORT']}"]
    else:
        rendezvous = []
    # For one process, torchrun would only add the seconds that it takes to import torch.
    if rendezvous and process_count(plan) > 1:
        torchrun = [sys.executable, "-P", "-m", "torch.distributed.run", *rendezvous]
        command = [
            *(*torchrun, f"--nproc-per-node={process_count(plan)}", f"--log-dir={scratch}"),
            *("--no-python", *command),
        ]
    # torchrun would take the PET_ variables that Kubernetes sets as more options.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PET_")}
    path = launcher_log(plan.output, int(env[LAUNCHER]))
    if withheld(plan.env, env):
        make_private(path)
    with path.open("ab") as log:
        return subprocess.Popen(
            command,
            env=inherited | env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            # Ctrl-C then reaches the launcher alone, which decides how the ranks stop.
            start_new_session=True,
            preexec_fn=_before_start,
        )


def launcher_log(folder: Path, launcher: int) -> Path:
    return folder / "logs" / (f"launcher-{launcher}.log" if launcher else "launcher.log")


def _before_start() -> None:
    die_with_parent()
    # Some Slurm clusters send the time-limit warning to every process of the job.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)


def _nodes(plan: Plan) -> int:
    return int(plan.experiment["launch"]["nodes"]) if plan.only_rank is None else 1
