"""A run's story from its events, whether it ended, crashed or is still going."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from primus_core.config.secrets import redact, withheld
from primus_core.events import STEP_FIELDS, Event, iter_events, layer_figures, metrics_of
from primus_core.loading.writer import hidden
from primus_core.report.summaries import Curve, Point, Speed, StepTimes

type Curves = defaultdict[str, Curve]

_STRETCHES_OF_A_LAYER = 50


@dataclass
class History:
    started: Event | None = None
    ended: Event | None = None
    attempts: int = 0
    tokens: int = 0
    last_step: Event | None = None
    last_eval: Event | None = None
    train: Curves = field(default_factory=lambda: defaultdict(Curve))
    held_out: Curves = field(default_factory=lambda: defaultdict(Curve))
    layers: dict[str, dict[str, Curve]] = field(default_factory=dict)
    """By figure, and then by layer."""
    patches: dict[str, Event] = field(default_factory=dict)
    kernels: dict[tuple[str, str], Event] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    last_time: float | None = None
    experiment: dict[str, Any] = field(default_factory=dict)
    _private: dict[str, str] = field(default_factory=dict)
    _times: StepTimes = field(default_factory=StepTimes)
    _first_warm: int = 0

    @classmethod
    def read(cls, folder: Path) -> Self:
        history, limits, limit = cls(), iter(_last_kept_steps(folder)), math.inf
        for event in iter_events(folder):
            history.last_time = event.get("time")
            match event["kind"]:
                case "run_started":
                    history._start(event)
                    limit = next(limits, math.inf)
                case "step" | "eval" | "layers" if event["step"] > limit:
                    pass
                case "step":
                    history._step(event)
                case "eval":
                    history.last_eval = event
                    history._extend(history.held_out, event, "loss")
                case "layers":
                    history._layers(event)
                case "patch":
                    history.patches[event["id"]] = event
                case "kernel":
                    history.kernels[event["op"], event["impl"]] = event
                case "note":
                    history.notes.append(redact(event["text"], history._private))
                case "stopped_early":
                    history.notes.append(
                        f"stopped early, with its best evaluation at step {event['best_step']}"
                    )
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
    def planned_steps(self) -> int:
        assert self.started
        return int(
            (self.started["plan"].get("phase") or {}).get("total_steps") or self.experiment["train"]["steps"]
        )

    @property
    def peak_memory(self) -> int | None:
        return int(max((point.value for point in self.train["peak_memory"].points()), default=0)) or None

    def speed(self) -> Speed | None:
        return self._times.speed()

    def _start(self, event: Event) -> None:
        plan = event["plan"]
        # A run stored by Primus 0.1 holds private values in clear.
        self.experiment = hidden(plan["experiment"])
        self._private = withheld(self.experiment.get("env", {}), plan["experiment"].get("env", {}))
        next_phase = self.ended and self.ended["status"] == "ok" and self.ended.get("restarting")
        self.started, self.ended, self.attempts = event, None, self.attempts + (not next_phase)
        self.patches, self.kernels, self.notes = {}, {}, self.notes if next_phase else []
        self._first_warm = _steps_done(event) + 1 + self.experiment["log"]["skip_steps"]
        self.tokens = plan.get("tokens", self.tokens if plan["resume"] else 0)

    def _step(self, event: Event) -> None:
        self.last_step = event
        self.tokens = event.get("total_tokens", self.tokens + event.get("tokens", 0))
        self._extend(self.train, event, *STEP_FIELDS)
        if event["step"] >= self._first_warm:
            self._times.add(event)

    def _extend(self, curves: Curves, event: Event, *fields: str) -> None:
        for name in (*fields, *metrics_of(event)):
            if (value := event.get(name)) is not None:
                curves[name].add(Point(event["step"], self.tokens, value))

    def _layers(self, event: Event) -> None:
        for figure, layer, value in layer_figures(event):
            curve = self.layers.setdefault(figure, {}).setdefault(layer, Curve(_STRETCHES_OF_A_LAYER))
            curve.add(Point(event["step"], self.tokens, value))


def _steps_done(started: Event) -> int:
    resume = started["plan"]["resume"]
    return int(resume["step"]) if resume else 0


def _last_kept_steps(folder: Path) -> list[float]:
    """For each attempt, the last step that no later one did over again. One that starts afresh keeps nothing."""
    starts = [_steps_done(event) or -1 for event in iter_events(folder, kinds=("run_started",))]
    return list(itertools.accumulate(reversed(starts[1:]), min, initial=math.inf))[::-1]
