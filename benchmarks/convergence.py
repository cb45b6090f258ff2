"""Does the tuned path learn what Megatron's own layers learn, FP8 what bf16 does, and a bf16 optimizer state too?

uv run benchmarks/convergence.py [overrides] [--compare fp8|moments|gradients] [--seeds N...] [--branch STEP] [--moe]

Trains on the source of installed packages. Passes when the held-out losses differ by under 1%, or for the kernels,
by no more than two seeds do. For the optimizer's state, each of three seeds must be within 0.5%. So must a control,
the fp32 run with other rounding, or else the runs are too noisy to show a difference of that size.
"""

import argparse
import json
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from runs import WORKLOADS, train

from primus_core import load_experiment

# Rounding changes when the loss leaves its first plateau. In 300 steps, that moves the result by more than 0.5%.
LOW_NOISE = (
    "train.steps=2000",
    "optimizer.lr=3e-4",
    "optimizer.min_lr=0",
    "optimizer.warmup_steps=600",
    "optimizer.schedule=linear",
    "data.held_out=0.05",
    "eval.steps=100",
)
# Enough text for about one pass of those runs.
LONG_CORPUS = ("torch", "transformers", "sympy", "megatron.core", "numpy", "networkx")
MOMENTS = (*LOW_NOISE, "optimizer.moment_dtype=bf16")
# One rank reduces nothing, so the gradients are summed in bf16 only over micro-batches.
GRADIENTS = (*MOMENTS, "optimizer.gradient_dtype=bf16", "train.micro_batch_size=10")
IN_FP32 = {"fp32": LOW_NOISE, "fp32, two micro-batches": (*LOW_NOISE, "train.micro_batch_size=20")}
# The run on trial, the one to match, and perhaps one that measures the noise.
COMPARISONS = {
    "kernels": {
        "tuned": (),
        "stock": ("train.kernels=stock",),
        "tuned, another seed": ("train.seed=4321",),
    },
    "fp8": {"fp8": ("train.steps=500", "train.precision=fp8"), "bf16": ("train.steps=500",)},
    "moments": {"bf16 moments": MOMENTS, **IN_FP32},
    "gradients": {"bf16 moments and gradients": GRADIENTS, **IN_FP32},
}


def write_corpus(path, packages):
    files = [file for name in packages for file in sorted(Path(find_spec(name).origin).parent.rglob("*.py"))]
    random.Random(0).shuffle(files)  # so that the held-out tail is like the rest
    texts = [file.read_text(encoding="utf-8") for file in files]
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return sum(len(text.encode()) for text in texts)


def branched(workload, runs, step, trunk):
    """Trains the run to match up to `step`, and has all the runs continue from there."""
    wanted = list(runs.values())[1]
    experiment = load_experiment(workload, wanted, backend="megatron")
    if not 0 < step < (end := experiment.train.steps):
        sys.exit(f"--branch must be a step before the last one, which is {end}")
    shortened = f"train.steps={step}", f"optimizer.decay_steps={experiment.optimizer.decay_steps or end}"
    train(workload, trunk, *wanted, *shortened, "checkpoint.enabled=true", "eval.steps=0")
    return {name: (*own, f"checkpoint.from={trunk}") for name, own in runs.items()}


def held_out_losses(workload, runs, folder):
    """Trains each, and prints their table."""

    def run(name):
        return train(workload, folder / name, *runs[name])

    with ThreadPoolExecutor() as pool:  # nothing is timed, so the runs share the GPU
        results = dict(zip(runs, pool.map(run, runs), strict=True))
    started = next(iter(results.values()))["run_started"][0]
    print(f"\n{started['hardware']['name']}, {started['data']['train_tokens']:,} tokens")
    print("\n| Run | First loss | Last loss | Held-out loss |\n|---|--:|--:|--:|")
    for name, events in results.items():
        losses = events["step"][0]["loss"], events["step"][-1]["loss"], events["eval"][-1]["loss"]
        print(f"| {name} |", *(f"{loss:.4f} |" for loss in losses))
    return [events["eval"][-1]["loss"] for events in results.values()]


def judge_state(tried, wanted, control):
    gap, noise = tried / wanted - 1, control / wanted - 1
    print(f"\nThe first is {gap:+.3%} from the second, and the control {noise:+.3%}.", flush=True)
    return max(abs(gap), abs(noise)) < 0.005


def judge_kernels(tried, wanted, reseeded=None):
    gap = tried / wanted - 1
    print(f"\nThe first is {gap:+.2%} from the second.", flush=True)
    if reseeded is None:
        return abs(gap) < 0.01
    noise = abs(tried - reseeded) / wanted
    print(f"The seeds differ by {noise:.2%}.", flush=True)
    return abs(gap) < 0.01 or abs(gap) <= noise


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", help="settings for every run")
    parser.add_argument("--compare", choices=COMPARISONS, default="kernels")
    parser.add_argument("--output", type=Path, help="keep the runs in this folder")
    parser.add_argument("--seeds", type=int, nargs="+", help="train.seed of each round of runs")
    parser.add_argument("--branch", type=int, metavar="STEP", help="the runs share their first STEP steps")
    parser.add_argument("--moe", action="store_true", help="train a model with experts")
    arguments = parser.parse_args()
    workload = WORKLOADS / ("convergence_moe.yaml" if arguments.moe else "convergence.yaml")
    runs, of_state = COMPARISONS[arguments.compare], arguments.compare in ("moments", "gradients")
    judge, passed = judge_state if of_state else judge_kernels, []
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "source.jsonl")
        print(f"{write_corpus(corpus, LONG_CORPUS if of_state else ('torch',)) / 1e6:.1f} MB of text")
        for seed in arguments.seeds or ((1, 2, 3) if of_state else (1234,)):
            settings = {
                name: (f"data.files={corpus}", f"train.seed={seed}", *own, *arguments.overrides)
                for name, own in runs.items()
            }
            folder = Path(arguments.output or scratch, f"seed-{seed}")
            print(f"\nSeed {seed}", flush=True)
            if arguments.branch:
                settings = branched(workload, settings, arguments.branch, folder / "trunk")
            passed.append(judge(*held_out_losses(workload, settings, folder)))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
