"""Starting the ranks on this machine."""

import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path

from primus_core.backend.plan import Plan

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """Have the kernel end this process when its parent ends, even by `kill -9`."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def process_count(plan: Plan) -> int:
    return 1 if plan.start == "host" else plan.layout.world_size


def worker_command(plan: Plan, plan_file: Path, scratch: Path) -> list[str]:
    # -P keeps a stray `torch.py` in the working folder out of the workers' imports.
    worker = [
        sys.executable,
        "-P",
        "-u",
        "-m",
        "primus_core.launch.worker",
        str(plan_file),
        str(scratch / "ranks"),
    ]
    if process_count(plan) == 1:
        return worker  # torchrun would only add the seconds that it takes to import torch
    return [
        *(sys.executable, "-P", "-m", "torch.distributed.run", f"--nproc-per-node={process_count(plan)}"),
        # A file, because torchrun's TCP store listens on every interface.
        *("--rdzv-backend=c10d", f"--rdzv-endpoint={scratch / 'agent'}", "--rdzv-conf=store_type=file"),
        *("--local-addr=127.0.0.1", f"--log-dir={scratch}", "--no-python", *worker),
    ]


def start_workers(plan: Plan, plan_file: Path, scratch: Path, env: dict[str, str]) -> subprocess.Popen[bytes]:
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with (plan.output / "logs" / "launcher.log").open("ab") as log:
        return subprocess.Popen(
            worker_command(plan, plan_file, scratch),
            env=os.environ | env | alone,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            # Ctrl-C then reaches the launcher alone, which decides how the ranks stop.
            start_new_session=True,
            preexec_fn=die_with_parent,
        )
