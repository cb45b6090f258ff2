"""The learning rate at each step, which every engine must follow."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

from primus_core.config.experiment import Experiment


def warmup_steps(experiment: Experiment) -> int:
    ratio = experiment.optimizer.warmup_ratio
    if ratio is None:
        return experiment.optimizer.warmup_steps
    return math.ceil(Fraction(str(ratio)) * experiment.train.steps)


@dataclass(frozen=True)
class Schedule:
    """Steps count from 1. The rate rises to `peak` at step `warmup`, holds until step `hold`, and
    falls to `floor` at step `end`."""

    shape: str
    peak: float
    floor: float
    warmup: int
    hold: int
    end: int

    @classmethod
    def of(cls, experiment: Experiment) -> Self:
        optimizer = experiment.optimizer
        warmup = max(warmup_steps(experiment), 1)
        end = max(optimizer.decay_steps or experiment.train.steps, warmup + 1)
        cooldown = optimizer.cooldown_steps or max(end // 5, 1)
        hold = max(end - cooldown, warmup) if optimizer.schedule == "wsd" else warmup
        return cls(optimizer.schedule, optimizer.lr, optimizer.min_lr, warmup, hold, end)

    def __call__(self, step: int) -> float:
        if step <= self.hold or self.shape == "constant":
            return self.peak * min(step / self.warmup, 1)
        done = min((step - self.hold) / (self.end - self.hold), 1)
        left = (1 + math.cos(math.pi * done)) / 2 if self.shape == "cosine" else 1 - done
        return self.floor + (self.peak - self.floor) * left
