"""What is kept of a run's steps, in memory that does not grow with their number."""

import itertools
import math
import random
from dataclasses import dataclass
from typing import NamedTuple

from primus_core.events import Event

_SAMPLED_STEPS = 2048


class Point(NamedTuple):
    step: int
    tokens: int
    value: float


class Curve:
    """Its ends, and the lowest and highest point of each stretch, so that no spike is lost."""

    def __init__(self, stretches: int = 600) -> None:
        self._most, self._length, self._count = stretches, 1, 0
        self._stretches: list[tuple[Point, Point]] = []
        self._ends: tuple[Point, ...] = ()

    def add(self, point: Point) -> None:
        if self._count == self._most * self._length:
            self._stretches = [_extremes(*a, *b) for a, b in itertools.batched(self._stretches, 2)]
            self._length *= 2
        if self._count % self._length == 0:
            self._stretches.append((point, point))
        elif not self._stretches[-1][0].value <= point.value <= self._stretches[-1][1].value:
            self._stretches[-1] = _extremes(*self._stretches[-1], point)
        self._count += 1
        self._ends = self._ends[0] if self._ends else point, point

    def points(self) -> list[Point]:
        return sorted({*self._ends, *itertools.chain(*self._stretches)})


def _extremes(*points: Point) -> tuple[Point, Point]:
    return min(points, key=lambda point: point.value), max(points, key=lambda point: point.value)


@dataclass(frozen=True)
class Speed:
    """That of the median step."""

    step_seconds: float
    spread: float | None
    """The standard deviation of the steps' times over their median."""
    tokens_per_second: float
    tflops: float
    mfu: float | None
    timed_steps: int


class StepTimes:
    """The median of a longer run is that of a uniform sample of its steps."""

    def __init__(self) -> None:
        self._sample: list[tuple[float, float, float, float | None]] = []
        self._random = random.Random(0)
        self._count, self._mean, self._squares = 0, 0.0, 0.0

    def add(self, step: Event) -> None:
        seconds = step["seconds"]
        self._count += 1
        change = seconds - self._mean  # Welford's variance
        self._mean += change / self._count
        self._squares += change * (seconds - self._mean)
        figures = seconds, step["tokens_per_second"], step["tflops"], step.get("mfu")
        if self._count <= _SAMPLED_STEPS:
            self._sample.append(figures)
        elif (place := self._random.randrange(self._count)) < _SAMPLED_STEPS:
            self._sample[place] = figures

    def speed(self) -> Speed | None:
        if not self._sample:
            return None
        median, rate, tflops, mfu = sorted(self._sample, key=lambda each: each[0])[len(self._sample) // 2]
        spread = math.sqrt(self._squares / (self._count - 1)) / median if self._count > 1 else None
        return Speed(median, spread, rate, tflops, mfu, self._count)
