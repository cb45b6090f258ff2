"""QLoRA beside LoRA on a bf16 base, on one GPU: speed, peak memory, and what `primus project memory` says.

uv run --group bench benchmarks/qlora.py [overrides]
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from random_model import random_model
from runs import WORKLOADS, train

from primus_core.hardware import load_hardware
from primus_core.loading.load import load_shape
from primus_core.projection.job import ProjectedJob
from primus_core.projection.memory import peak

WORKLOAD = WORKLOADS / "qlora.yaml"
WARMUP_STEPS = 2
METHODS = {
    "bf16": [],
    "nf4": ["lora.quantize=nf4"],
    "nf4-offload": ["lora.quantize=nf4", "train.offload=true"],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="changes to the workload")
    parser.add_argument("--only", nargs="*", choices=METHODS, default=list(METHODS))
    parser.add_argument("--weights", type=Path, help="a folder that keeps the random model for the next time")
    parser.add_argument(
        "--draw", action="store_true", help="each run draws the weights: slower, and needs no disk"
    )
    arguments = parser.parse_args()
    shape = load_shape(WORKLOAD, arguments.overrides, None)
    if shape.train.steps <= WARMUP_STEPS:
        sys.exit(f"train.steps must be more than the {WARMUP_STEPS} steps of warm-up.")
    if (gpu := shape.launch.device != "cpu") and not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    print(
        torch.cuda.get_device_name() if gpu else "CPU",
        f"torch {torch.__version__}",
        shape.model.name,
        sep=", ",
    )
    print("\n| Base | Tokens/s | Steps, ms | Peak GiB | Projected GiB | First loss |")
    print("|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        source = (
            []
            if arguments.draw
            else [f"model.from={random_model(shape.model, arguments.weights or scratch)}"]
        )
        for name in arguments.only:
            overrides = [*arguments.overrides, *METHODS[name]]
            # The card changes no size.
            projected = peak(ProjectedJob.of(load_shape(WORKLOAD, overrides, None), 1, load_hardware("h100")))
            steps = train(WORKLOAD, Path(scratch, name), *overrides, *source)["step"]
            speed = statistics.median(each["tokens_per_second"] for each in steps[WARMUP_STEPS:])
            sizes = " | ".join(f"{each / 2**30:.2f}" for each in (steps[-1]["peak_memory"], projected))
            times = [each["seconds"] * 1e3 for each in steps[WARMUP_STEPS:]]
            spread = f"{min(times):,.0f} to {max(times):,.0f}"
            print(f"| {name} | {speed:,.0f} | {spread} | {sizes} | {steps[0]['loss']:.4f} |", flush=True)


if __name__ == "__main__":
    main()
