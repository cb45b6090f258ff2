"""Does the tuned path learn what Megatron's own layers learn? Trains on the installed torch's source.

uv run benchmarks/convergence.py [overrides]

Passes when the held-out losses differ by under 1%, or by no more than two seeds do.
"""

import json
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from runs import WORKLOADS, train

RUNS = {"tuned": (), "stock": ("train.kernels=stock",), "tuned, another seed": ("train.seed=4321",)}


def write_corpus(path):
    files = sorted(Path(find_spec("torch").origin).parent.rglob("*.py"))
    random.Random(0).shuffle(files)  # so that the held-out tail is like the rest
    texts = [file.read_text(encoding="utf-8") for file in files]
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return sum(len(text.encode()) for text in texts)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "torch.jsonl")
        size = write_corpus(corpus)

        def run(name):
            overrides = (f"data.files={corpus}", *RUNS[name], *sys.argv[1:])
            return train(WORKLOADS / "convergence.yaml", Path(scratch, name), *overrides)

        with ThreadPoolExecutor() as pool:  # nothing is timed, so the runs share the GPU
            results = dict(zip(RUNS, pool.map(run, RUNS), strict=True))

    started = results["tuned"]["run_started"][0]
    print(
        f"{started['hardware']['name']}, {size / 1e6:.1f} MB of text, {started['data']['train_tokens']:,} tokens"
    )
    print("\n| Run | First loss | Last loss | Held-out loss |\n|---|--:|--:|--:|")
    for name, events in results.items():
        losses = events["step"][0]["loss"], events["step"][-1]["loss"], events["eval"][-1]["loss"]
        print(f"| {name} |", *(f"{loss:.4f} |" for loss in losses))
    tuned, stock, reseeded = (events["eval"][-1]["loss"] for events in results.values())
    paths, seeds = abs(tuned - stock) / stock, abs(tuned - reseeded) / stock
    print(f"\nThe paths differ by {paths:.2%}, and the seeds by {seeds:.2%}.")
    sys.exit(not (paths < 0.01 or paths <= seeds))


if __name__ == "__main__":
    main()
