"""Does the tuned path learn what Megatron's own layers learn, FP8 what bf16 does, and a bf16 optimizer state too?

uv run benchmarks/convergence.py [--compare fp8|moments|gradients] [overrides]

Trains on the installed torch's source. Passes when the held-out losses differ by under 1%, or for the kernels,
by no more than two seeds do. For the optimizer's state the limit is 0.5%.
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

# The run on trial, the one to match, and that first one with another seed.
COMPARISONS = {
    "kernels": {
        "tuned": (),
        "stock": ("train.kernels=stock",),
        "tuned, another seed": ("train.seed=4321",),
    },
    "fp8": {"fp8": ("train.steps=500", "train.precision=fp8"), "bf16": ("train.steps=500",)},
    "moments": {"bf16 moments": ("optimizer.moment_dtype=bf16",), "fp32": ()},
    "gradients": {
        "bf16 moments and gradients": ("optimizer.moment_dtype=bf16", "optimizer.gradient_dtype=bf16"),
        "fp32": (),
    },
}


def write_corpus(path):
    files = sorted(Path(find_spec("torch").origin).parent.rglob("*.py"))
    random.Random(0).shuffle(files)  # so that the held-out tail is like the rest
    texts = [file.read_text(encoding="utf-8") for file in files]
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return sum(len(text.encode()) for text in texts)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", help="settings for every run")
    parser.add_argument("--compare", choices=COMPARISONS, default="kernels")
    parser.add_argument("--output", type=Path, help="keep the runs in this folder")
    arguments = parser.parse_args()
    runs = COMPARISONS[arguments.compare]
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "torch.jsonl")
        size = write_corpus(corpus)

        def run(name):
            overrides = (f"data.files={corpus}", *runs[name], *arguments.overrides)
            return train(WORKLOADS / "convergence.yaml", Path(arguments.output or scratch, name), *overrides)

        with ThreadPoolExecutor() as pool:  # nothing is timed, so the runs share the GPU
            results = dict(zip(runs, pool.map(run, runs), strict=True))

    started = next(iter(results.values()))["run_started"][0]
    print(
        f"{started['hardware']['name']}, {size / 1e6:.1f} MB of text, {started['data']['train_tokens']:,} tokens"
    )
    print("\n| Run | First loss | Last loss | Held-out loss |\n|---|--:|--:|--:|")
    for name, events in results.items():
        losses = events["step"][0]["loss"], events["step"][-1]["loss"], events["eval"][-1]["loss"]
        print(f"| {name} |", *(f"{loss:.4f} |" for loss in losses))
    tried, wanted, *reseeded = (events["eval"][-1]["loss"] for events in results.values())
    gap, noise = abs(tried - wanted) / wanted, [abs(tried - other) / wanted for other in reseeded]
    print(f"\nThe first two differ by {gap:.2%}.", *(f"The seeds differ by {each:.2%}." for each in noise))
    limit = 0.005 if arguments.compare in ("moments", "gradients") else 0.01
    sys.exit(not (gap < limit or any(gap <= each for each in noise)))


if __name__ == "__main__":
    main()
