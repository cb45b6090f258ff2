"""Running `primus-megatron train`, or a peer, from a benchmark."""

import json
import subprocess
import sys
from pathlib import Path

from primus_core import read_events

WORKLOADS = Path(__file__).parent / "workloads"


def train(workload: Path, output: Path, *overrides: str) -> dict[str, list[dict]]:
    """The run's events by kind. Raises, with the command's own message, when it fails."""
    command = [
        sys.executable,
        "-m",
        "primus_core",
        "train",
        str(workload),
        "backend=megatron",
        f"output={output}",
    ]
    done = subprocess.run([*command, *overrides], capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr.strip())
    events: dict[str, list[dict]] = {}
    for event in read_events(output):
        events.setdefault(event["kind"], []).append(event)
    return events


def peer_steps(script: str, *arguments: object) -> list[dict]:
    """What a script in this folder prints last: each step's seconds, loss and peak memory."""
    command = [sys.executable, Path(__file__).with_name(script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr.strip()[-2000:])
    return json.loads(done.stdout.splitlines()[-1])
