"""Pretraining steps on one GPU, with and without `data.document_masking`, on the same rows.

uv run benchmarks/document_masking.py [--median TOKENS] [overrides]
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
from runs import WORKLOADS, train

from primus_core import load_experiment
from primus_core.data.indexed import write_tokens

WORKLOAD = WORKLOADS / "dense.yaml"
WARMUP_STEPS = 2


def write_documents(prefix, experiment, median):
    """Random tokens, enough that no row comes twice. The lengths are log-normal, as those of web pages are."""
    draw, needed = np.random.default_rng(0), (experiment.train.steps + 1) * experiment.tokens_per_step
    lengths = np.ceil(draw.lognormal(np.log(median), 1, needed)).astype(np.int64)
    lengths = lengths[: np.searchsorted(lengths.cumsum(), needed) + 1]
    tokens = draw.integers(experiment.model.vocab_size, size=lengths.sum())
    write_tokens(prefix, [(tokens, lengths, np.ones(len(lengths), np.bool_))], experiment.model.vocab_size)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="changes to the workload")
    parser.add_argument("--median", type=int, default=600, help="a document's tokens (default: %(default)s)")
    arguments = parser.parse_args()
    print("| Card | Masking | Step, ms | Tokens/s | Peak GiB |\n|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        write_documents(f"{scratch}/tokens", load_experiment(WORKLOAD, arguments.overrides), arguments.median)
        data = ["data.mock=false", f"data.files={scratch}/tokens", "data.held_out=0", *arguments.overrides]
        for masking in ("false", "true"):
            events = train(WORKLOAD, Path(scratch, masking), *data, f"data.document_masking={masking}")
            steps = events["step"][WARMUP_STEPS:]
            seconds = statistics.median(step["seconds"] for step in steps)
            print(
                f"| {events['run_started'][0]['hardware']['name']} | {masking} | {1000 * seconds:.1f} "
                f"| {steps[0]['tokens'] / seconds:,.0f} | {steps[-1]['peak_memory'] / 2**30:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
