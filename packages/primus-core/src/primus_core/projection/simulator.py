"""A discrete-event simulation of one step of a pipeline."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from primus_core.projection.schedules import Kind, PipelineSchedule

# Beyond this many forwards, the steady state is extended and not simulated.
_MOST_FORWARDS = 12_000


class Times(NamedTuple):
    """One micro-batch through one stage."""

    forward: float
    backward: float
    """The input's gradient alone."""
    weight: float


class Span(NamedTuple):
    kind: Kind
    stage: int
    micro_batch: int
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    schedule: PipelineSchedule
    ranks: list[list[Span]]

    @property
    def step_time(self) -> float:
        """From the first start to the last finish."""
        return max(spans[-1].end for spans in self.ranks)

    @property
    def period(self) -> float:
        """The longest span of any one rank, which is the step time when steps may overlap."""
        return max(spans[-1].end - spans[0].start for spans in self.ranks)


def simulate(schedule: PipelineSchedule, times: Sequence[Times], transfer: float = 0.0) -> Timeline:
    """Each task starts when its rank is free and its input has come. `transfer` delays but occupies no rank."""
    last, ranks = len(times) - 1, range(schedule.ranks)
    stages = [schedule.stages(rank) for rank in ranks]
    home = {stage: rank for rank in ranks for stage in stages[rank]}
    orders = [schedule.order(rank) for rank in ranks]
    durations = [{"F": f, "B": b, "W": w, "BW": b + w} for f, b, w in times]
    # By whether it goes forward, stage and micro-batch: when the input is there.
    arrivals = {(True, 0, micro): 0.0 for micro in range(schedule.micro_batches)}
    done: list[list[Span]] = [[] for _ in ranks]
    awaited: dict[tuple[bool, int, int], int] = {}
    runnable = deque(ranks)
    while runnable:
        rank = runnable.popleft()
        spans, order = done[rank], orders[rank]
        now = spans[-1].end if spans else 0.0
        for index in range(len(spans), len(order)):
            kind, chunk, micro = order[index]
            stage, forward = stages[rank][chunk], kind == "F"
            arrival = now if kind == "W" else arrivals.pop((forward, stage, micro), None)
            if arrival is None:
                awaited[forward, stage, micro] = rank
                break
            start = max(now, arrival)
            now = start + durations[stage][kind]
            spans.append(Span(kind, stage, micro, start, now))
            if kind == "W" or (stage == 0 and not forward):
                continue
            onward = forward and stage < last
            target = (onward, stage + onward if forward else stage - 1, micro)
            arrivals[target] = now + transfer * (home[target[1]] != rank)
            if target in awaited:
                runnable.append(awaited.pop(target))
    assert not awaited, f"{schedule} deadlocks"
    return Timeline(schedule, done)


def step_time(schedule: PipelineSchedule, times: Sequence[Times], transfer: float) -> float:
    """`simulate(...).step_time`, at a cost that does not grow with the micro-batches."""
    rounds = max(_MOST_FORWARDS // (len(times) * schedule.ranks), 3)
    longer, shorter = schedule.shortened(rounds + 1), schedule.shortened(rounds)
    if schedule.micro_batches <= longer.micro_batches + shorter.micro_batches:
        return simulate(schedule, times, transfer).step_time
    long, short = (simulate(each, times, transfer).step_time for each in (longer, shorter))
    return long + (long - short) * (schedule.micro_batches - longer.micro_batches) / schedule.ranks


def busy_times(schedule: PipelineSchedule, times: Sequence[Times]) -> list[float]:
    return [
        schedule.micro_batches * sum(sum(times[stage]) for stage in schedule.stages(rank))
        for rank in range(schedule.ranks)
    ]
