"""How the time and memory of `primus data prepare` grow with a corpus.

uv run benchmarks/tokenizing.py [--megabytes 10 100] [overrides]
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics


def write_corpus(path, megabytes):
    """Python's documentation over and over, in records that serve for either task."""
    text = "\n".join(topics.values())
    pieces = [text[start : start + 1000] for start in range(0, len(text) - 1000, 1000)]
    lines = itertools.cycle(
        json.dumps({"prompt": each[:200], "completion": each[200:]}) + "\n" for each in pieces
    )
    with path.open("w") as stream:
        written = 0
        while written < megabytes * 10**6:
            written += stream.write(next(lines))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as model.from=ID")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[10, 100])
    arguments = parser.parse_args()
    print("| Task | MB | CPU seconds | Peak MiB |\n|---|--:|--:|--:|")
    tasks = {"pretrain": "data.text_field=completion", "sft": "train.task=sft"}
    for (task, setting), megabytes in itertools.product(tasks.items(), arguments.megabytes):
        with tempfile.TemporaryDirectory() as scratch:
            write_corpus(Path(scratch, "corpus.jsonl"), megabytes)
            settings = [
                setting,
                f"data.files={scratch}/corpus.jsonl",
                f"data.cache={scratch}",
                "data.seq_length=2048",
            ]
            command = [
                sys.executable,
                "-m",
                "primus_core",
                "data",
                "prepare",
                *settings,
                *arguments.overrides,
            ]
            _, failed, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        if failed:
            sys.exit(1)
        print(
            f"| {task} | {megabytes} | {usage.ru_utime + usage.ru_stime:.1f} | {usage.ru_maxrss / 1024:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
