"""A run's story from its events, whether it ended, crashed or is still going."""

import math
import statistics
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any, Self

from primus_core.config.secrets import redact, withheld
from primus_core.events import STEP_FIELDS, Event, iter_events, metrics_of
from primus_core.loading.writer import hidden


class Steps:
    """The numbers of the step events, by column: a twentieth of the memory that the events would take."""

    def __init__(self) -> None:
        self.columns = {name: array("d") for name in ("step", *STEP_FIELDS)}
        self.warm = bytearray()
        """Whether each is past its attempt's warm-up."""

    def __len__(self) -> int:
        return len(self.warm)

    def __getitem__(self, index: int) -> Event:
        values = {name: column[index] for name, column in self.columns.items()}
        finite = {name: None if math.isnan(value) else value for name, value in values.items()}
        return finite | {"step": int(values["step"])}

    def append(self, event: Event, warm: bool) -> None:
        for name in metrics_of(event):
            if name not in self.columns:
                self.columns[name] = array("d", [math.nan]) * len(self)
        self.warm.append(warm)
        for name, column in self.columns.items():
            column.append(math.nan if event.get(name) is None else event[name])

    def forget_after(self, step: int) -> None:
        kept = bisect_right(self.columns["step"], step)
        del self.warm[kept:]
        for column in self.columns.values():
            del column[kept:]

    def curve(self, name: str) -> Iterator[tuple[int, float]]:
        pairs = zip(self.columns["step"], self.columns.get(name, ()), strict=False)
        return ((int(step), value) for step, value in pairs if not math.isnan(value))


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


@dataclass
class History:
    started: Event | None = None
    ended: Event | None = None
    attempts: int = 0
    steps: Steps = field(default_factory=Steps)
    evals: list[Event] = field(default_factory=list)
    patches: dict[str, Event] = field(default_factory=dict)
    kernels: dict[tuple[str, str], Event] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    last_time: float | None = None
    experiment: dict[str, Any] = field(default_factory=dict)
    _private: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> Self:
        history, first_warm = cls(), 0
        for event in iter_events(folder):
            history.last_time = event.get("time")
            match event["kind"]:
                case "run_started":
                    first_warm = history._start(event)
                case "step":
                    history.steps.append(event, event["step"] >= first_warm)
                case "eval":
                    history.evals.append(event)
                case "patch":
                    history.patches[event["id"]] = event
                case "kernel":
                    history.kernels[event["op"], event["impl"]] = event
                case "note":
                    history.notes.append(redact(event["text"], history._private))
                case "run_ended":
                    history.ended = event | {
                        "cause": event["cause"] and redact(event["cause"], history._private)
                    }
        return history

    @property
    def device(self) -> str | None:
        if not self.started:
            return None
        return f"{self.started['plan']['layout']['world_size']} x {self.started['hardware']['name']}"

    @property
    def peak_memory(self) -> int | None:
        return int(max(self.steps.columns["peak_memory"])) if self.steps else None

    def speed(self) -> Speed | None:
        every = self.steps.columns["seconds"]
        if not (seconds := array("d", compress(every, self.steps.warm))):
            return None
        median = statistics.median_high(seconds)
        middle = self.steps[next(i for i, warm in enumerate(self.steps.warm) if warm and every[i] == median)]
        spread = statistics.stdev(seconds) / median if len(seconds) > 1 else None
        rates = {name: middle[name] for name in ("tokens_per_second", "tflops", "mfu")}
        return Speed(middle["seconds"], spread, timed_steps=len(seconds), **rates)

    def _start(self, event: Event) -> int:
        """Forget what a restart does over again. Returns the first step that is past warm-up."""
        resume = event["plan"]["resume"]
        kept = resume["step"] if resume else 0
        self.steps.forget_after(kept)
        self.evals = [each for each in self.evals if each["step"] <= kept]
        # A run stored by Primus 0.1 holds private values in clear.
        stored = event["plan"]["experiment"]
        self.experiment = hidden(stored)
        self._private = withheld(self.experiment.get("env", {}), stored.get("env", {}))
        self.started, self.ended, self.attempts = event, None, self.attempts + 1
        self.patches, self.kernels, self.notes = {}, {}, []
        return int(kept + 1 + self.experiment["log"]["skip_steps"])
