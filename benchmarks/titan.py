"""Whole training steps on one GPU: primus-titan's kernels beside TorchTitan's own layers, compiled.

uv run --package primus-titan benchmarks/titan.py

Every row runs under the adapter, so the stock one too computes on bf16 copies of the weights, where
TorchTitan alone would use autocast on one GPU.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from runs import WORKLOADS

from primus_core import read_events

WARMUP_STEPS = 2
STACKS = {
    "stock-compiled": ["train.kernels=stock", "titan.compile.enable=true"],
    "tuned": [],
    "tuned-compiled": ["titan.compile.enable=true"],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workload", type=Path, default=WORKLOADS / "dense.yaml", help="an experiment file")
    parser.add_argument("--only", nargs="+", choices=STACKS, default=list(STACKS))
    arguments = parser.parse_args()
    print("| Stack | Device | Tokens/s | Peak GiB | Last loss |\n|---|---|--:|--:|--:|")
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as scratch:
            settings = [str(arguments.workload), "backend=titan", f"output={scratch}/run", *STACKS[name]]
            command = [sys.executable, "-m", "primus_core", "train", *settings]
            if code := subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode:
                sys.exit(code)
            events = read_events(f"{scratch}/run")
        device = next(event["hardware"]["name"] for event in events if event["kind"] == "run_started")
        steps = [event for event in events if event["kind"] == "step"][WARMUP_STEPS:]
        speed = statistics.median(step["tokens"] / step["seconds"] for step in steps)
        memory, loss = steps[-1]["peak_memory"] / 2**30, steps[-1]["loss"]
        print(f"| {name} | {device} | {speed:,.0f} | {memory:.1f} | {loss:.2f} |", flush=True)


if __name__ == "__main__":
    main()
