"""`primus project memory`, `performance`, `pipeline` and `search`."""

import json
import math
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from primus_core.backend.protocol import Backend
from primus_core.backend.registry import require_backend
from primus_core.config.experiment import Experiment
from primus_core.config.layout import smallest_world
from primus_core.config.load import load_experiment
from primus_core.errors import ConfigError
from primus_core.files import write_whole
from primus_core.model.tensors import count_parameters
from primus_core.projection import drawing
from primus_core.projection.advice import CAVEAT, remedy, smallest_change
from primus_core.projection.hardware import GIB, Hardware, load_hardware
from primus_core.projection.job import Job
from primus_core.projection.layers import rank_parameters
from primus_core.projection.memory import Memory, fits, peak, project_memory
from primus_core.projection.performance import pipeline_times, project_step, rates, transfer_time
from primus_core.projection.schedules import Schedule
from primus_core.projection.search import Found, Space, changed, launch_size
from primus_core.projection.simulator import Times, busy_times, simulate
from primus_core.terminal import count, duration, print_table

_BARE = ("stages", "microbatches", "virtual_stages", "forward", "backward", "weight", "communication")
_MOST_FORWARDS = 500_000
_ROWS_FOR_A_GPU = 8


def memory(arguments: Namespace) -> None:
    job, backend = _job(arguments, timed=False)
    ranks = [
        {
            "rank": rank,
            "layers": sum(number for stage in stages for _, number in stage.layers),
            "parameters": sum(rank_parameters(job.share, stages)),
            **{f"{part}_bytes": size for part, size in each._asdict().items()},
            "peak_bytes": each.total,
        }
        for rank, (stages, each) in enumerate(zip(job.ranks, project_memory(job), strict=True))
    ]
    verdict, sentence = _verdict(job, backend)
    if arguments.json:
        _print_json(_about(job) | verdict | {"ranks": ranks})
        return
    print(f"{_heading(job)}\n\nGiB on one GPU of each pipeline rank:")
    parts = (*Memory._fields, "peak")
    rows = [
        (
            f"{each['rank']}",
            f"{each['layers']}",
            count(each["parameters"]),
            *(_gib(each[f"{part}_bytes"]) for part in parts),
        )
        for each in ranks
    ]
    _print_numbers(("rank", "layers", "parameters", *parts), rows)
    _close(job.notes(), sentence)


def performance(arguments: Namespace) -> None:
    job, backend = _job(arguments)
    step, steps = project_step(job), job.experiment.train.steps
    speed, (verdict, sentence) = _speed(job, step.total), _verdict(job, backend)
    busy = busy_times(job.schedule, pipeline_times(job))
    ranks = [
        _bubble(rank, busy[rank], step.pipeline)
        | {"activations_bytes": each.activations, "peak_bytes": each.total}
        for rank, each in enumerate(project_memory(job))
    ]
    if arguments.json:
        parts = {f"{part}_time": seconds for part, seconds in step._asdict().items()}
        _print_json(
            _about(job) | speed | parts | {"time_to_finish": steps * step.total} | verdict | {"ranks": ranks}
        )
        return
    print(
        f"{_heading(job)}\n\n"
        f"step        {duration(step.total)}: {duration(step.pipeline)} forward and backward, "
        f"{duration(step.synchronization)} waiting for data parallelism, {duration(step.optimizer)} optimizer\n"
        f"throughput  {speed['tokens_per_second_per_gpu']:,.0f} tokens/s/GPU, {speed['tflops']:.0f} TFLOP/s/GPU, "
        f"MFU {speed['mfu']:.1%}\n"
        f"to finish   {duration(steps * step.total)} for {steps:,} steps\n"
    )
    rows = [
        (
            f"{each['rank']}",
            duration(each["bubble_time"]),
            f"{each['bubble_ratio']:.1%}",
            _gib(each["activations_bytes"]),
            _gib(each["peak_bytes"]),
        )
        for each in ranks
    ]
    _print_numbers(("rank", "bubble", "of the passes", "activations GiB", "peak GiB"), rows)
    _close(job.notes(), sentence)


def pipeline(arguments: Namespace) -> None:
    if arguments.to and not arguments.to.endswith((".svg", ".json")):
        raise ConfigError(
            f"--to: expected a name that ends in .svg, or .json for a trace; got {arguments.to}"
        )
    if any(getattr(arguments, name) is not None for name in _BARE):
        job, (schedule, times, transfer) = None, _bare(arguments)
    else:
        job = _job(arguments)[0]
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
        _bubble(rank, busy, timeline.step_time)
        | {"in_flight": max(map(sum, schedule.held(rank))) / schedule.pieces}
        for rank, busy in enumerate(busy_times(schedule, times))
    ]
    if arguments.json:
        shape = {
            "stages": schedule.ranks,
            "virtual_stages": schedule.pieces,
            "microbatches": schedule.micro_batches,
        }
        found = {"step_time": timeline.step_time, "period": timeline.period, "ranks": ranks}
        _print_json(
            {"schedule": schedule.name} | shape | found | {"notes": [*job.notes(), CAVEAT] if job else []}
        )
        return
    print(f"{_heading(job)}\n\n{title}\n" if job else f"{title}\n")
    rows = [
        (
            f"{each['rank']}",
            f"{each['bubble_time']:.4g}{unit}",
            f"{each['bubble_ratio']:.1%}",
            f"{each['in_flight']:g}",
        )
        for each in ranks
    ]
    _print_numbers(("rank", "bubble", "of the step", "micro-batches in flight"), rows)
    if arguments.to:
        print(f"\nWrote {arguments.to}.")
    if job:
        _close(job.notes())


def search(arguments: Namespace) -> None:
    if arguments.top < 1:
        raise ConfigError(f"--top: expected at least 1, got {arguments.top}")
    experiment, gpus, hardware, backend = _inputs(arguments, timed=True)
    given, notes = launch_size(experiment, gpus, hardware), []
    if not experiment.origin("train.global_batch_size"):
        given["train.global_batch_size"] = _ROWS_FOR_A_GPU * gpus
        notes.append(f"train.global_batch_size is not set, so this takes {_ROWS_FOR_A_GPU} rows for each GPU")
    space = Space(changed(experiment, given), gpus, hardware, backend)
    if not (best := space.fastest(arguments.top)):
        raise space.why_none()
    layouts = [
        _layout(found.job)
        | _speed(found.job, seconds)
        | {"peak_bytes": peak(found.job), "overrides": Found(found.job, given | found.changes).overrides}
        for found, seconds in best
    ]
    job = best[0][0].job
    if arguments.json:
        _print_json(_subject(job) | {"layouts": layouts, "notes": [*notes, *job.notes(), CAVEAT]})
        return
    print(f"{_heading(job).splitlines()[0]}\n")
    shown = [
        key for key in _layout(job) if key in ("data_parallel", "micro_batch_size") or _varies(key, layouts)
    ]
    rows = [
        (
            *(f"{each[key]}" for key in shown),
            _gib(each["peak_bytes"]),
            duration(each["step_time"]),
            f"{each['tokens_per_second_per_gpu']:,.0f}",
            f"{each['mfu']:.1%}",
        )
        for each in layouts
    ]
    titles = [
        {"data_parallel": "data", "virtual_stages": "virtual", "micro_batch_size": "rows"}.get(k, k)
        for k in shown
    ]
    _print_numbers((*titles, "peak GiB", "step", "tokens/s/GPU", "MFU"), rows)
    _close(
        [*notes, *job.notes()],
        f"The overrides for the first:\n  {' '.join(layouts[0]['overrides']) or 'none'}",
    )


def _varies(key: str, layouts: list[dict[str, Any]]) -> bool:
    return key != "microbatches" and any(each[key] not in (1, "1f1b", "auto", "none") for each in layouts)


def _inputs(arguments: Namespace, timed: bool) -> tuple[Experiment, int, Hardware, Backend]:
    experiment = load_experiment(arguments.file, arguments.overrides, backend=arguments.backend)
    hardware, launch, train = load_hardware(arguments.hardware or "h100"), experiment.launch, experiment.train
    if train.kernels == "stock":
        raise experiment.error(
            "only the tuned path's memory and time are modelled. Use auto.", "train.kernels"
        )
    if train.precision not in ("auto", "bf16") and (timed or train.precision != "fp32"):
        raise experiment.error(f"{train.precision} is not modelled. Use bf16.", "train.precision")
    gpus = arguments.gpus
    if gpus is None and (launch.processes or launch.nodes > 1):
        gpus = launch.nodes * (launch.processes or hardware.gpus_per_node)
        if launch.nodes > 1 or gpus > hardware.gpus_per_node:
            hardware = hardware.model_copy(update={"gpus_per_node": gpus // launch.nodes})
    elif gpus is None:
        gpus = smallest_world(experiment)
    elif not 1 <= gpus <= 2**20 or (gpus > hardware.gpus_per_node and gpus % hardware.gpus_per_node):
        raise ConfigError(
            f"--gpus: expected 1 to {hardware.gpus_per_node}, or whole nodes of that many; got {gpus}"
        )
    return experiment, gpus, hardware, require_backend(experiment.backend)


def _job(arguments: Namespace, timed: bool = True) -> tuple[Job, Backend]:
    experiment, gpus, hardware, backend = _inputs(arguments, timed)
    try:
        job = Job.of(experiment, gpus, hardware)
        job.check(backend)
    except ConfigError as error:
        raise ConfigError(f"{error}\n`{arguments.program} project search` lists layouts that run.") from None
    return job, backend


def _bare(arguments: Namespace) -> tuple[Schedule, list[Times], float]:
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
    schedule = Schedule(name, arguments.stages, arguments.virtual_stages, arguments.microbatches)
    columns = [_times(flag, getattr(arguments, flag) or "1", schedule.ranks) for flag in Times._fields]
    if not any(map(any, columns)):
        raise ConfigError("--forward, --backward and --weight are all 0")
    by_stage = {
        stage: Times(*(column[rank] / schedule.pieces for column in columns))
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


def _verdict(job: Job, backend: Backend) -> tuple[dict[str, Any], str]:
    card, needed, enough = job.hardware, peak(job), fits(job)
    found = None if enough else smallest_change(job, backend)
    change = found and {
        "overrides": found.overrides,
        "gpus": found.job.layout.world_size,
        "peak_bytes": peak(found.job),
    }
    sentence = (
        f"It {'fits' if enough else 'does not fit'}: {_gib(needed)} of {_gib(card.usable_bytes)} GiB "
        f"({card.memory_gib:g} less {card.reserved_gib:g} reserved)."
    )
    fields = {
        "fits": enough,
        "peak_bytes": needed,
        "usable_bytes": round(card.usable_bytes),
        "change": change,
    }
    return fields, sentence if enough else f"{sentence}\n{remedy(job, found)}"


def _bubble(rank: int, busy: float, whole: float) -> dict[str, Any]:
    idle = whole - busy if whole - busy > 1e-9 * whole else 0.0  # rounding is no bubble
    return {"rank": rank, "bubble_time": idle, "bubble_ratio": idle / whole}


def _speed(job: Job, seconds: float) -> dict[str, Any]:
    found = rates(job, seconds)
    each = found.tokens_per_second / job.layout.world_size
    return {"step_time": seconds, "tokens_per_second_per_gpu": each, "tflops": found.tflops, "mfu": found.mfu}


def _subject(job: Job) -> dict[str, Any]:
    experiment = job.experiment
    return {
        "model": experiment.model.name,
        "parameters": count_parameters(experiment.model),
        "backend": experiment.backend,
        "card": job.hardware.card,
        "gpus": job.layout.world_size,
    }


def _layout(job: Job) -> dict[str, Any]:
    ways = ("tensor", "pipeline", "virtual_stages", "schedule", "context", "expert", "shard")
    return {way: getattr(job.experiment.parallel, way) for way in ways} | {
        "data_parallel": job.layout.data_parallel,
        "micro_batch_size": job.layout.micro_batch_size,
        "microbatches": job.layout.micro_batches,
        "recompute": job.experiment.train.recompute,
    }


def _about(job: Job) -> dict[str, Any]:
    return _subject(job) | {"layout": _layout(job), "notes": [*job.notes(), CAVEAT]}


def _heading(job: Job) -> str:
    about, layout, experiment = _subject(job), _layout(job), job.experiment
    ways = [f"{key.replace('_', ' ')} {value}" for key, value in layout.items() if _varies(key, [layout])]
    return (
        f"{about['model']} ({count(about['parameters'])} parameters) on {about['gpus']} x {about['card']} with "
        f"{about['backend']}, {experiment.train.global_batch_size} rows of {experiment.data.seq_length} tokens a step\n"
        + ", ".join([*ways, f"{layout['microbatches']} micro-batch(es)"])
    )


def _gib(size: float) -> str:
    return f"{size / GIB:.1f}"


def _print_json(fields: dict[str, Any]) -> None:
    print(json.dumps({"version": 1, **fields}, indent=2))


def _print_numbers(header: tuple[str, ...], rows: list[Any]) -> None:
    print_table(header, rows, right=range(len(header)))


def _close(notes: list[str], *sentences: str) -> None:
    print("", *sentences, *(f"note: {note}" for note in notes), CAVEAT, sep="\n")
