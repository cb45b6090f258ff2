"""`primus project search`."""

from argparse import Namespace
from typing import Any

from primus_core.cli.project import output
from primus_core.cli.project.inputs import read_inputs
from primus_core.errors import ConfigError
from primus_core.projection.advice import CAVEAT
from primus_core.projection.memory import peak
from primus_core.projection.performance import host_notes
from primus_core.projection.search import Found, Space, changed, launch_size

_ROWS_FOR_A_GPU = 8


def search(arguments: Namespace) -> None:
    if arguments.top < 1:
        raise ConfigError(f"--top: expected at least 1, got {arguments.top}")
    experiment, gpus, hardware, backend = read_inputs(arguments, timed=True)
    given, notes = launch_size(experiment, gpus, hardware), []
    if not experiment.origin("train.global_batch_size"):
        given["train.global_batch_size"] = _ROWS_FOR_A_GPU * gpus
        notes.append(f"train.global_batch_size is not set, so this takes {_ROWS_FOR_A_GPU} rows for each GPU")
    space = Space(changed(experiment, given), gpus, hardware, backend)
    if not (best := space.fastest(arguments.top)):
        raise space.why_none()
    layouts: list[dict[str, Any]] = [
        output.layout_fields(found.job)
        | output.speed_fields(found.job, seconds)
        | {"peak_bytes": peak(found.job), "overrides": Found(found.job, given | found.changes).overrides}
        for found, seconds in best
    ]
    job = best[0][0].job
    notes += [*job.notes(), *host_notes(job)]
    if arguments.json:
        output.print_json(output.subject_fields(job) | {"layouts": layouts, "notes": [*notes, CAVEAT]})
        return
    print(f"{output.heading(job).splitlines()[0]}\n")
    shown = [
        key
        for key in output.layout_fields(job)
        if key in ("data_parallel", "micro_batch_size") or output.is_used(key, layouts)
    ]
    rows = [
        (
            *(f"{each[key]}" for key in shown),
            output.gib(each["peak_bytes"]),
            f"{each['step_time']:.4g} s",
            f"{each['tokens_per_second_per_gpu']:,.0f}",
            f"{each['mfu']:.1%}",
        )
        for each in layouts
    ]
    titles = [
        {"data_parallel": "data", "virtual_stages": "virtual", "micro_batch_size": "rows"}.get(k, k)
        for k in shown
    ]
    output.print_numbers((*titles, "peak GiB", "step", "tokens/s/GPU", "MFU"), rows)
    output.print_ending(
        notes,
        f"The overrides for the first:\n  {' '.join(layouts[0]['overrides']) or 'none'}",
    )
