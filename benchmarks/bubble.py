"""Does a zero-bubble run on Megatron have the bubble that `primus project pipeline` predicts?

uv run primus-megatron train experiment.yaml parallel.schedule=zb-h1 profile.start_step=3 --output RUN
uv run benchmarks/bubble.py RUN...

Replays the order of work in the ranks' traces with each task's measured time, and no time for transfers. The
prediction gets each rank's mean times. With too few GPUs, give one `launch.only_rank` run for each pipeline rank.
"""

import argparse
import bisect
import gzip
import json
import re
import subprocess
import sys
from pathlib import Path

from primus_core import read_events


def tasks_of(trace):
    """The kind, stage, micro-batch and seconds of each task. On a GPU, the seconds are those of its kernels."""
    events = sorted(
        json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"], key=lambda each: each["ts"]
    )
    spans = [
        each
        for each in events
        if each.get("cat") == "user_annotation" and re.fullmatch(r"[FBW] \d+ \d+", each["name"])
    ]
    kernels = {each["args"]["correlation"]: each["dur"] for each in events if each.get("cat") == "kernel"}
    micros, starts = [0.0 if kernels else each["dur"] for each in spans], [each["ts"] for each in spans]
    for launch in (each for each in events if each.get("cat") in ("cuda_runtime", "cuda_driver")):
        at = bisect.bisect(starts, launch["ts"]) - 1
        if at >= 0 and launch["ts"] < starts[at] + spans[at]["dur"]:
            micros[at] += kernels.get(launch["args"]["correlation"], 0)
    names = (each["name"].split() for each in spans)
    return [
        (kind, int(stage), int(micro), time / 1e6)
        for (kind, stage, micro), time in zip(names, micros, strict=True)
    ]


def replay(ranks):
    """The step's time, if each task starts once its rank is free and the task before it in the model has ended."""
    last, ended = max(stage for tasks in ranks for _, stage, _, _ in tasks), {}
    clocks, waiting = [0.0] * len(ranks), [list(tasks) for tasks in ranks]
    while any(waiting):
        before = len(ended)
        for rank, tasks in enumerate(waiting):
            while tasks:
                kind, stage, micro, seconds = tasks[0]
                needs = (kind, stage + (-1 if kind == "F" else 1), micro)
                if kind != "W" and 0 <= needs[1] <= last and needs not in ended:
                    break
                clocks[rank] = ended[tasks.pop(0)[:3]] = (
                    max(clocks[rank], ended.get(needs, 0) * (kind != "W")) + seconds
                )
        if len(ended) == before:
            sys.exit("a pipeline rank's trace is missing")
    return max(clocks)


def predicted(name, ranks):
    count = 1 + max(micro for _, _, micro, _ in ranks[0])
    chunks = len({stage for _, stage, _, _ in ranks[0]})
    name = "interleaved" if name == "1f1b" and chunks > 1 else name
    flags = [
        f"--schedule={name}",
        f"--stages={len(ranks)}",
        f"--virtual-stages={chunks}",
        f"--microbatches={count}",
    ]
    for kind, flag in (("F", "forward"), ("B", "backward"), ("W", "weight")):
        means = [sum(task[3] for task in tasks if task[0] == kind) / count for tasks in ranks]
        flags.append(f"--{flag}={','.join(map(str, means))}")
    command = [sys.executable, "-m", "primus_core", "project", "pipeline", "--json", *flags]
    return json.loads(subprocess.check_output(command))["step_time"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", nargs="+", type=Path)
    runs = parser.parse_args().runs
    traces = [tasks_of(trace) for run in runs for trace in run.glob("profile/trace-rank-*.json.gz")]
    # One rank of each pipeline stage, in order.
    ranks = [
        tasks for _, tasks in sorted({min(task[1] for task in tasks): tasks for tasks in traces}.items())
    ]
    started = next(each for each in read_events(runs[0]) if each["kind"] == "run_started")
    name = started["plan"]["experiment"]["parallel"]["schedule"]
    busiest = max(sum(task[3] for task in tasks) for tasks in ranks)
    steps = {"replayed": replay(ranks), "predicted": predicted(name, ranks)}
    steps["predicted for 1f1b"] = predicted("1f1b", ranks)
    print(f"{name} on {len(ranks)} ranks, {started['hardware']['name']}\n")
    print("| | Step, ms | The busiest rank's bubble |\n|---|--:|--:|")
    for row, seconds in steps.items():
        print(f"| {row} | {seconds * 1e3:.1f} | {1 - busiest / seconds:.1%} |")


if __name__ == "__main__":
    main()
