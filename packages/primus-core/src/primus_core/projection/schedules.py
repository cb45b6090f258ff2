"""The order in which each rank of a pipeline does its work.

The zero-bubble schedules are those of Qi et al., "Zero Bubble Pipeline Parallelism" (2024).
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate
from typing import Literal

from primus_core.errors import ConfigError

# Forward, the input's gradient, the weights' gradient, or both gradients in one pass.
type Kind = Literal["F", "B", "W", "BW"]
# A kind, which of the rank's model chunks, and the micro-batch.
type Task = tuple[Kind, int, int]


@dataclass(frozen=True)
class PipelineSchedule:
    name: str
    ranks: int
    chunks: int
    """Stages on each rank."""
    micro_batches: int

    def __post_init__(self) -> None:
        if needed := {"1f1b": 1, "zb-h2": 1, "zbv": 2}.get(self.name):
            if self.chunks != needed:
                raise ConfigError(
                    f"{self.name} has {needed} virtual stage(s) on each rank, not {self.chunks}"
                )
        elif self.name == "interleaved" and self.chunks == 1:
            raise ConfigError("interleaved needs at least 2 virtual stages on each rank")
        elif self.chunks > 1 and self.micro_batches % self.ranks:
            raise ConfigError(
                f"virtual stages need a multiple of {self.ranks} micro-batches, not {self.micro_batches}"
            )

    def stages(self, rank: int) -> tuple[int, ...]:
        """Where the rank's chunks stand in the model."""
        if self.name == "zbv":
            return rank, 2 * self.ranks - 1 - rank
        return tuple(range(rank, self.ranks * self.chunks, self.ranks))

    def order(self, rank: int) -> list[Task]:
        return self._v_shaped(rank) if self.name == "zbv" else self._alternating(rank)

    def shortened(self, rounds: int) -> "PipelineSchedule":
        """With whole rounds of micro-batches taken out of the steady state, which repeats."""
        most = rounds * self.ranks + self.micro_batches % self.ranks
        return replace(self, micro_batches=min(self.micro_batches, most))

    def held(self, rank: int) -> tuple[tuple[int, ...], ...]:
        """At each moment that may be the peak, how many micro-batches each chunk keeps activations for."""
        return _held(self.shortened(3), rank)

    def deferred(self, rank: int) -> int:
        """The most micro-batches of any chunks whose weights' gradients are waiting at once."""
        return _deferred(self.shortened(3), rank) if self.name.startswith("zb") else 0

    def _alternating(self, rank: int) -> list[Task]:
        """Some forwards ahead, then one of each. The zero-bubble forms put off the weights' gradients."""
        ranks, chunks, later = self.ranks, self.chunks, self.ranks - 1 - rank
        total = self.micro_batches * chunks
        ahead = 2 * later if self.name == "zb-h2" else later
        if chunks > 1:
            ahead = (chunks - 1) * ranks + later * (2 if self.name == "interleaved" else 1)
        lag = {"zb-h1": rank, "zb-h2": 2 * rank}.get(self.name)
        # A round of as many micro-batches as ranks goes through one chunk before the next.
        turns = [(n // ranks % chunks, n // (ranks * chunks) * ranks + n % ranks) for n in range(total)]
        tasks: list[Task] = []
        for turn in range(-ahead, total + (lag or 0)):
            if turn + ahead < total:
                tasks.append(("F", *turns[turn + ahead]))
            if 0 <= turn < total:
                tasks.append(("BW" if lag is None else "B", chunks - 1 - turns[turn][0], turns[turn][1]))
            if lag is not None and turn >= lag:
                tasks.append(("W", chunks - 1 - turns[turn - lag][0], turns[turn - lag][1]))
        return tasks

    def _v_shaped(self, rank: int) -> list[Task]:
        """Chunk 0 is on the way down the ranks and chunk 1 on the way back."""
        rest, full = self.ranks - rank, max(self.micro_batches, 2 * self.ranks - 1)
        phases: list[tuple[int, list[tuple[Kind, int]]]] = [
            (2 * rest - 1, [("F", 0)]),
            (rank, [("F", 1), ("F", 0)]),
            (rest, [("F", 1), ("B", 1), ("W", 1)]),
            (full - self.ranks, [("F", 0), ("B", 0), ("W", 0), ("F", 1), ("B", 1), ("W", 1)]),
            (rank, [("B", 0), ("B", 1)]),
            (rest, [("B", 0), ("W", 0)]),
            (rank, [("W", 1), ("W", 0)]),
        ]
        done: Counter[tuple[Kind, int]] = Counter()
        tasks: list[Task] = []
        for times, pattern in phases:
            for work in pattern * times:
                if done[work] < self.micro_batches:
                    tasks.append((*work, done[work]))
                    done[work] += 1
        return tasks


@lru_cache(maxsize=8192)
def _held(schedule: PipelineSchedule, rank: int) -> tuple[tuple[int, ...], ...]:
    counts, seen = [0] * schedule.chunks, set()
    for kind, chunk, _ in schedule.order(rank):
        if kind == "F":
            counts[chunk] += 1
            seen.add(tuple(counts))
        elif kind != "B":
            counts[chunk] -= 1
    # A moment that another beats by one more micro-batch cannot be the peak.
    return tuple(
        each
        for each in sorted(seen)
        if not any((*each[:n], each[n] + 1, *each[n + 1 :]) in seen for n in range(schedule.chunks))
    )


@lru_cache(maxsize=8192)
def _deferred(schedule: PipelineSchedule, rank: int) -> int:
    return max(accumulate((kind == "B") - (kind == "W") for kind, _, _ in schedule.order(rank)))
