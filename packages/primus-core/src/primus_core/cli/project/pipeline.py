"""`primus project pipeline`."""

import math
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from primus_core.cli.project.inputs import read_job
from primus_core.cli.project.output import bubble_fields, heading, print_ending, print_json, print_numbers
from primus_core.errors import ConfigError
from primus_core.files import write_whole
from primus_core.projection import drawing
from primus_core.projection.advice import CAVEAT
from primus_core.projection.performance import pipeline_times, transfer_time
from primus_core.projection.schedules import PipelineSchedule
from primus_core.projection.simulator import Times, busy_times, simulate

_BARE = ("stages", "microbatches", "virtual_stages", "forward", "backward", "weight", "communication")
_MOST_FORWARDS = 500_000


def pipeline(arguments: Namespace) -> None:
    if arguments.to and not arguments.to.endswith((".svg", ".json")):
        raise ConfigError(
            f"--to: expected a name that ends in .svg, or .json for a trace; got {arguments.to}"
        )
    if any(getattr(arguments, name) is not None for name in _BARE):
        job, (schedule, times, transfer) = None, _bare(arguments)
    else:
        job = read_job(arguments)[0]
        schedule = replace(job.schedule, name=arguments.schedule or job.schedule.name)
        times, transfer = pipeline_times(job), transfer_time(job)
    if len(times) * schedule.micro_batches > _MOST_FORWARDS:
        raise ConfigError(f"stages times micro-batches may be {_MOST_FORWARDS:,} at most. Simulate fewer.")
    timeline, unit = simulate(schedule, times, transfer), " s" if job else ""
    title = (
        f"{schedule.name} on {schedule.ranks} rank(s) with {schedule.micro_batches} micro-batch(es), simulated: "
        f"step time {timeline.step_time:.6g}{unit}, period {timeline.period:.6g}{unit}"
    )
    if arguments.to:
        as_svg = arguments.to.endswith(".svg")
        write_whole(
            Path(arguments.to),
            drawing.svg(timeline, title, unit) if as_svg else drawing.chrome_trace(timeline),
        )
    ranks = [
        bubble_fields(rank, busy, timeline.step_time)
        | {"in_flight": max(map(sum, schedule.held(rank))) / schedule.chunks}
        for rank, busy in enumerate(busy_times(schedule, times))
    ]
    if arguments.json:
        shape = {
            "stages": schedule.ranks,
            "virtual_stages": schedule.chunks,
            "microbatches": schedule.micro_batches,
        }
        found = {"step_time": timeline.step_time, "period": timeline.period, "ranks": ranks}
        print_json(
            {"schedule": schedule.name} | shape | found | {"notes": [*job.notes(), CAVEAT] if job else []}
        )
        return
    print(f"{heading(job)}\n\n{title}\n" if job else f"{title}\n")
    rows = [
        (
            f"{each['rank']}",
            f"{each['bubble_time']:.4g}{unit}",
            f"{each['bubble_ratio']:.1%}",
            f"{each['in_flight']:g}",
        )
        for each in ranks
    ]
    print_numbers(("rank", "bubble", "of the step", "micro-batches in flight"), rows)
    if arguments.to:
        print(f"\nWrote {arguments.to}.")
    if job:
        print_ending(job.notes())


def _bare(arguments: Namespace) -> tuple[PipelineSchedule, list[Times], float]:
    if arguments.file or arguments.overrides or arguments.hardware or arguments.gpus is not None:
        extra = arguments.file or next(iter(arguments.overrides), "--hardware or --gpus")
        raise ConfigError(
            f"give an experiment or the stages and their times, not both. This has {extra} too."
        )
    name = arguments.schedule or "1f1b"
    if arguments.virtual_stages is None:
        arguments.virtual_stages = 2 if name in ("interleaved", "zbv") else 1
    for flag in ("stages", "microbatches", "virtual_stages"):
        if not 1 <= (getattr(arguments, flag) or 0) <= 10_000:
            raise ConfigError(f"--{flag.replace('_', '-')}: give a number from 1 to 10000")
    schedule = PipelineSchedule(name, arguments.stages, arguments.virtual_stages, arguments.microbatches)
    columns = [_times(flag, getattr(arguments, flag) or "1", schedule.ranks) for flag in Times._fields]
    if not any(map(any, columns)):
        raise ConfigError("--forward, --backward and --weight are all 0")
    by_stage = {
        stage: Times(*(column[rank] / schedule.chunks for column in columns))
        for rank in range(schedule.ranks)
        for stage in schedule.stages(rank)
    }
    transfer = _times("communication", arguments.communication or "0", 1)[0]
    return schedule, [by_stage[stage] for stage in sorted(by_stage)], transfer


def _times(flag: str, text: str, ranks: int) -> list[float]:
    several = f", or {ranks} with commas between" if ranks > 1 else ""
    problem = ConfigError(f"--{flag}: expected a time of 0 or more{several}; got {text!r}")
    try:
        times = [float(each) for each in text.split(",")]
    except ValueError:
        raise problem from None
    if len(times) not in (1, ranks) or not all(math.isfinite(each) and each >= 0 for each in times):
        raise problem
    return times * (ranks // len(times))
