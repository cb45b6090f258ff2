"""Time and memory up to the first batch of a trillion tokens, in 10,000 sparse shards.

    uv run benchmarks/large_corpus.py

Each line of JSON is a new process that does the launcher's work on the data and then a rank's. The one at the
first step has an empty cache. The one at the last step resumes from the position that a checkpoint would hold.
"""

import json
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from primus_core import load_experiment
from primus_core.checkpoint.comparison import identified_sources
from primus_core.data.batches import Batches
from primus_core.data.cursor import START, Cursor
from primus_core.data.indexed import write_tokens
from primus_core.data.prepare import prepared_batches

SHARDS, DOCUMENTS, DOCUMENT_TOKENS, ROWS = 10_000, 100_000, 1000, 1024
MIXES = {"no weights": "shards", "one weight": "[{path: shards, weight: 1}]"}


def write_shards(folder: Path) -> None:
    """One real index under every name. Each `.bin` is a hole after its first token."""
    lengths, ends = np.full(DOCUMENTS, DOCUMENT_TOKENS), np.ones(DOCUMENTS, np.bool_)
    write_tokens(str(folder / "model"), [(np.zeros(0), lengths, ends)], 2**16)
    (folder / "shards").mkdir()
    for number in range(SHARDS):
        (folder / f"shards/{number:05}.idx").hardlink_to(folder / "model.idx")
        with (folder / f"shards/{number:05}.bin").open("wb") as stream:
            stream.write(number.to_bytes(2, "little"))
            stream.truncate(2 * DOCUMENTS * DOCUMENT_TOKENS)


def first_batch(mix: str, step: str, began: float) -> None:
    settings = [
        "data.seq_length=4096",
        "data.document_masking=true",
        "model.vocab_size=65536",
        "data.cache=cache",
    ]
    experiment = load_experiment(None, [f"data.files={MIXES[mix]}", *settings])
    saved, cursors = Path("cursor.json"), TypeAdapter(Cursor)
    start = cursors.validate_json(saved.read_bytes()) if step == "last" else START
    sources, _ = identified_sources(experiment)
    launcher = prepared_batches(sources, experiment, start)
    rank = Batches(
        experiment, [each.tokens for each in sources.train], [], None, launcher.cursor(start.samples)
    )
    rank.train(range(start.samples, start.samples + ROWS))
    times = {"seconds": round(time.time() - began, 1), "cpu_seconds": round(time.process_time(), 1)}
    tokens, peak = rank.train_tokens + rank.eval_tokens, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps({"mix": mix, "step": step, "tokens": tokens, **times, "mib": peak // 1024}))
    saved.write_bytes(cursors.dump_json(rank.cursor(rank.train_rows - ROWS)))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_shards(Path(folder))
        for mix in MIXES:
            for step in ("first", "last"):
                command = [sys.executable, str(Path(__file__).absolute()), mix, step, str(time.time())]
                subprocess.run(command, cwd=folder, check=True)
            shutil.rmtree(Path(folder, "cache"))


if __name__ == "__main__":
    if sys.argv[1:]:
        first_batch(sys.argv[1], sys.argv[2], float(sys.argv[3]))
    else:
        main()
