"""A schedule's tasks for one rank, together with its transfers, for a backend that runs the schedule itself."""

from functools import cache
from typing import NamedTuple

from primus_core.projection.schedules import Kind, PipelineSchedule
from primus_core.projection.simulator import Times, simulate


class Action(NamedTuple):
    kind: Kind
    stage: int
    micro_batch: int
    rank: int
    """The rank that does the task. For another than the program's own, this is the place to post the receive."""
    consumer: tuple[int, int] | None
    """The stage and the rank that read the result."""


@cache
def pipeline_program(schedule: PipelineSchedule, rank: int) -> tuple[Action, ...]:
    """This rank's tasks, and those whose results it receives.

    All ranks post their transfers in the order of one simulation. So none can wait for another in a cycle, even
    if a send blocks until it is received, as NCCL's may. That also holds for the forward tasks alone.
    """
    home = {stage: each for each in range(schedule.ranks) for stage in schedule.stages(each)}
    timed = []
    for producer, spans in enumerate(simulate(schedule, [Times(1, 1, 1)] * len(home)).ranks):
        for kind, stage, micro_batch, _, end in spans:
            target = stage + 1 if kind == "F" else stage - 1
            consumer = (target, home[target]) if kind != "W" and target in home else None
            if producer == rank or (consumer and consumer[1] == rank):
                timed.append((end, producer, Action(kind, stage, micro_batch, producer, consumer)))
    return tuple(action for _, _, action in sorted(timed))
