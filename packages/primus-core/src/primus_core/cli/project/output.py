"""The fields and lines that the four commands share."""

import json
from typing import Any

from primus_core.backends.protocol import Backend
from primus_core.hardware import GIB
from primus_core.model.tensors import count_parameters
from primus_core.projection.advice import CAVEAT, remedy, smallest_change
from primus_core.projection.job import ProjectedJob
from primus_core.projection.memory import fits, peak
from primus_core.projection.performance import rates
from primus_core.terminal import count, print_table


def judge_fit(job: ProjectedJob, backend: Backend) -> tuple[dict[str, Any], str]:
    card, needed, enough = job.hardware, peak(job), fits(job)
    found = None if enough else smallest_change(job, backend)
    change = found and {
        "overrides": found.overrides,
        "gpus": found.job.layout.world_size,
        "peak_bytes": peak(found.job),
    }
    sentence = (
        f"It {'fits' if enough else 'does not fit'}: {gib(needed)} of {gib(card.usable_bytes)} GiB "
        f"({card.memory_gib:g} less {card.reserved_gib:g} reserved)."
    )
    fields = {
        "fits": enough,
        "peak_bytes": needed,
        "usable_bytes": round(card.usable_bytes),
        "change": change,
    }
    return fields, sentence if enough else f"{sentence}\n{remedy(job, found)}"


def bubble_fields(rank: int, busy: float, whole: float) -> dict[str, Any]:
    idle = whole - busy if whole - busy > 1e-9 * whole else 0.0  # rounding is no bubble
    return {"rank": rank, "bubble_time": idle, "bubble_ratio": idle / whole}


def speed_fields(job: ProjectedJob, seconds: float) -> dict[str, Any]:
    found = rates(job, seconds)
    each = found.tokens_per_second / job.layout.world_size
    return {"step_time": seconds, "tokens_per_second_per_gpu": each, "tflops": found.tflops, "mfu": found.mfu}


def subject_fields(job: ProjectedJob) -> dict[str, Any]:
    experiment = job.experiment
    return {
        "model": experiment.model.name,
        "parameters": count_parameters(experiment.model),
        "backend": experiment.backend,
        "card": job.hardware.card,
        "gpus": job.layout.world_size,
    }


def layout_fields(job: ProjectedJob) -> dict[str, Any]:
    ways = ("tensor", "pipeline", "virtual_stages", "schedule", "context", "expert", "shard")
    return {way: getattr(job.experiment.parallel, way) for way in ways} | {
        "data_parallel": job.layout.data_parallel,
        "micro_batch_size": job.layout.micro_batch_size,
        "microbatches": job.layout.micro_batches,
        "recompute": job.experiment.train.recompute,
    }


def job_fields(job: ProjectedJob, *notes: str) -> dict[str, Any]:
    return subject_fields(job) | {"layout": layout_fields(job), "notes": [*job.notes(), *notes, CAVEAT]}


def heading(job: ProjectedJob) -> str:
    about, layout, experiment = subject_fields(job), layout_fields(job), job.experiment
    ways = [f"{key.replace('_', ' ')} {value}" for key, value in layout.items() if is_used(key, [layout])]
    return (
        f"{about['model']} ({count(about['parameters'])} parameters) on {about['gpus']} x {about['card']} with "
        f"{about['backend']}, {experiment.train.global_batch_size} rows of {experiment.data.seq_length} tokens a step\n"
        + ", ".join([*ways, f"{layout['microbatches']} micro-batch(es)"])
    )


def gib(size: float) -> str:
    return f"{size / GIB:.1f}"


def print_json(fields: dict[str, Any]) -> None:
    print(json.dumps({"version": 1, **fields}, indent=2))


def print_numbers(header: tuple[str, ...], rows: list[Any]) -> None:
    print_table(header, rows, right=range(len(header)))


def print_ending(notes: list[str], *sentences: str) -> None:
    print("", *sentences, *(f"note: {note}" for note in notes), CAVEAT, sep="\n")


def is_used(key: str, layouts: list[dict[str, Any]]) -> bool:
    return key != "microbatches" and any(each[key] not in (1, "1f1b", "auto", "none") for each in layouts)
