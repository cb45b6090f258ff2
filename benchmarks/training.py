"""Whole training steps on one GPU: Primus beside stock Megatron, compiled transformers and Liger.

uv run --group bench benchmarks/training.py
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from runs import WORKLOADS, train

from primus_core import load_experiment

WARMUP_STEPS = 2
# Its attention keeps the whole score matrix, so only one row at a time fits. Its steps are long and steady.
STOCK = ("train.kernels=stock", "train.micro_batch_size=1", "train.steps=6")


def on_primus(workload, *overrides):
    with tempfile.TemporaryDirectory() as scratch:
        return train(workload, Path(scratch, "run"), *overrides)["step"]


def on_transformers(workload, variant):
    command = [sys.executable, str(Path(__file__).with_name("transformers_peer.py")), variant, str(workload)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr.strip()[-2000:])
    return json.loads(done.stdout.splitlines()[-1])


STACKS = {
    "primus": on_primus,
    "megatron-stock": lambda workload: on_primus(workload, *STOCK),
    "transformers-compiled": lambda workload: on_transformers(workload, "compiled"),
    "transformers-liger": lambda workload: on_transformers(workload, "liger"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workload", type=Path, default=WORKLOADS / "dense.yaml", help="an experiment file")
    parser.add_argument("--only", nargs="+", choices=STACKS, default=list(STACKS))
    parser.add_argument("--json", type=Path, help="also write every step's figures here")
    arguments = parser.parse_args()
    experiment = load_experiment(arguments.workload)
    tokens = experiment.train.global_batch_size * experiment.data.seq_length

    import torch

    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    packages = ("torch", "triton", "megatron-core", "transformers", "liger-kernel")
    print(torch.cuda.get_device_name(), *(f"{name} {metadata.version(name)}" for name in packages), sep=", ")
    print(
        "\n| Stack | Tokens/s | Median step (range), ms | Peak GiB | Last loss | Primus is |"
        "\n|---|--:|--:|--:|--:|--:|"
    )
    results, medians = {}, {}
    for name in arguments.only:
        try:
            steps = results[name] = STACKS[name](arguments.workload)
        except RuntimeError as error:
            print(f"| {name} | failed | | | | |")
            print(error, file=sys.stderr)
            continue
        times = [step["seconds"] * 1000 for step in steps[WARMUP_STEPS:]]
        median = medians[name] = statistics.median(times)
        ratio = f"{median / medians['primus']:.2f}x" if "primus" in medians else ""
        print(
            f"| {name} | {tokens / median * 1000:,.0f} | {median:,.0f} ({min(times):,.0f} to {max(times):,.0f}) "
            f"| {steps[-1]['peak_memory'] / 2**30:.1f} | {steps[-1]['loss']:.2f} | {ratio} |",
            flush=True,
        )
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))
    sys.exit(len(results) < len(arguments.only))


if __name__ == "__main__":
    main()
