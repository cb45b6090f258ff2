"""Starting a probe process for each device, and collecting what all the nodes measured."""

import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from primus_core.cluster.launcher import Launcher, is_loopback
from primus_core.config.experiment import Experiment
from primus_core.config.secrets import redact, withheld
from primus_core.errors import ConfigError, PrimusError
from primus_core.launch.environment import worker_environment
from primus_core.launch.local import die_with_parent
from primus_core.loading.writer import masked_env
from primus_core.plan import Machine

type Probe = dict[str, Any]
"""`op` names a function of `probes.ops`, and the rest are its arguments."""


def measure(
    experiment: Experiment,
    machine: Machine,
    launcher: Launcher,
    each: int,
    probes: list[Probe],
    note: Any = None,
) -> list[dict[str, Any]]:
    """For every rank, its node's `note` and its `timings` of the probes. `each` ranks share a node.

    A timing is `{"seconds": [...]}`, or `{"error": ...}`.
    """
    if find_spec("torch") is None:
        raise PrimusError("measuring needs PyTorch, which is not installed")
    if launcher.local_rank is not None and each > 1:
        raise ConfigError("this command starts its own ranks. Run one copy of it on each node.")
    env = os.environ | worker_environment(experiment, machine, each, {})
    with tempfile.TemporaryDirectory(prefix="primus-") as name:
        scratch = Path(name)
        job = {
            "device": "cuda" if machine.gpus else "cpu",
            "each": each,
            "world": each * launcher.count,
            "master": launcher.master if launcher.count > 1 else None,
            "port": launcher.port,
            "loopback": is_loopback(launcher.master),
            "timeout": experiment.launch.join_timeout,
            "probes": probes,
            "note": note,
        }
        (scratch / "job.json").write_text(json.dumps(job))
        ranks = range(launcher.index * each, (launcher.index + 1) * each)
        processes = {rank: _start(scratch, rank, env) for rank in ranks}
        try:
            _wait(processes, scratch, withheld(masked_env(experiment, experiment.env), env))
        finally:
            for process in processes.values():
                process.kill()
                process.wait()
        found: list[dict[str, Any]] = json.loads((scratch / "results.json").read_text())
        return found


def _start(scratch: Path, rank: int, env: dict[str, str]) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-m", "primus_core.probes.rank", str(scratch), str(rank)]
    with (scratch / f"{rank}.log").open("wb") as log:
        return subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, preexec_fn=die_with_parent
        )


def _wait(processes: dict[int, subprocess.Popen[bytes]], scratch: Path, private: dict[str, str]) -> None:
    while {process.poll() for process in processes.values()} != {0}:
        for rank, process in processes.items():
            if process.returncode:
                lines = (scratch / f"{rank}.log").read_text(errors="replace").strip().splitlines()
                cause = redact(lines[-1], private) if lines else f"exit code {process.returncode}"
                raise PrimusError(f"the probe of rank {rank} failed: {cause}")
        time.sleep(0.05)
