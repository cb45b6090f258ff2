"""`primus project memory`."""

from argparse import Namespace

from primus_core.cli.project import output
from primus_core.cli.project.inputs import read_job
from primus_core.projection.layers import rank_parameters
from primus_core.projection.memory import Memory, project_memory
from primus_core.terminal import count


def memory(arguments: Namespace) -> None:
    job, backend = read_job(arguments, timed=False)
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
    verdict, sentence = output.judge_fit(job, backend)
    if arguments.json:
        output.print_json(output.job_fields(job) | verdict | {"ranks": ranks})
        return
    print(f"{output.heading(job)}\n\nGiB on one GPU of each pipeline rank:")
    parts = (*Memory._fields, "peak")
    rows = [
        (
            f"{each['rank']}",
            f"{each['layers']}",
            count(each["parameters"]),
            *(output.gib(each[f"{part}_bytes"]) for part in parts),
        )
        for each in ranks
    ]
    output.print_numbers(("rank", "layers", "parameters", *parts), rows)
    output.print_ending(job.notes(), sentence)
