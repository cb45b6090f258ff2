"""Running `primus-megatron train` from a benchmark."""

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
