"""A run's story from its events, whether it ended, crashed or is still going."""

import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from primus_core.run.events import Event, read_events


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
    steps: list[Event] = field(default_factory=list)
    evals: list[Event] = field(default_factory=list)
    warm: list[Event] = field(default_factory=list)
    """The steps that are past their attempt's warm-up."""
    patches: dict[str, Event] = field(default_factory=dict)
    kernels: dict[tuple[str, str], Event] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    last_time: float | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        history, first_warm = cls(), 0
        for event in read_events(folder):
            history.last_time = event.get("time")
            match event["kind"]:
                case "run_started":
                    first_warm = history._start(event)
                case "step":
                    history.steps.append(event)
                    history.warm += [event] * (event["step"] >= first_warm)
                case "eval":
                    history.evals.append(event)
                case "patch":
                    history.patches[event["id"]] = event
                case "kernel":
                    history.kernels[event["op"], event["impl"]] = event
                case "note":
                    history.notes.append(event["text"])
                case "run_ended":
                    history.ended = event
        return history

    @property
    def experiment(self) -> dict[str, Any]:
        return dict(self.started["plan"]["experiment"]) if self.started else {}

    @property
    def device(self) -> str | None:
        if not self.started:
            return None
        return f"{self.started['plan']['layout']['world_size']} x {self.started['hardware']['name']}"

    @property
    def peak_memory(self) -> int | None:
        return max((step["peak_memory"] for step in self.steps), default=None)

    def speed(self) -> Speed | None:
        if not self.warm:
            return None
        seconds = [step["seconds"] for step in self.warm]
        middle = self.warm[seconds.index(statistics.median_high(seconds))]
        spread = statistics.stdev(seconds) / middle["seconds"] if len(seconds) > 1 else None
        rates = {name: middle[name] for name in ("tokens_per_second", "tflops", "mfu")}
        return Speed(middle["seconds"], spread, timed_steps=len(seconds), **rates)

    def _start(self, event: Event) -> int:
        """Forget what a restart does over again. Returns the first step that is past warm-up."""
        resume = event["plan"]["resume"]
        kept = resume["step"] if resume else 0
        for events in (self.steps, self.evals, self.warm):
            events[:] = [each for each in events if each["step"] <= kept]
        self.started, self.ended, self.attempts = event, None, self.attempts + 1
        self.patches, self.kernels, self.notes = {}, {}, []
        return int(kept + 1 + self.experiment["log"]["skip_steps"])
