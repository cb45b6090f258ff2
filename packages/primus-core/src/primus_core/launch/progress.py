"""What the events say about one attempt at a run, and how it ended."""

import signal
from dataclasses import dataclass, field
from pathlib import Path

from primus_core.events import Event
from primus_core.files import shown
from primus_core.launch.folder import rank_log

# EX_TEMPFAIL: the run saved when it was warned of the time limit, and wants another turn.
REQUEUE = 75


@dataclass(frozen=True)
class Ending:
    status: str
    exit_code: int
    cause: str | None = None
    reason: str | None = None
    """The kind of failure: `refused`, `memory`, `crashed`, `died` or `hung`. A run that ended well before its
    last step has `patience`, or `phase` when the next one follows."""

    @property
    def worth_restarting(self) -> bool:
        return self.reason in ("crashed", "died", "hung")


@dataclass
class Progress:
    folder: Path
    launchers: int
    last_step: int
    step: int
    later_steps: int = 0
    """Those of the phases after this one."""
    saved: int | None = None
    """The last step that this attempt saved."""
    training: bool = False
    stopped_early: bool = False
    """Whether `eval.patience` has made the latest step the last."""
    over: bool = False
    """Whether the leader has recorded the end."""
    stop: Event | None = None
    """The latest request to stop."""
    ranks: dict[int, Event] = field(default_factory=dict)
    """The ranks that have ended, in that order."""
    finished: dict[int, Event] = field(default_factory=dict)
    """Likewise the launchers."""

    def add(self, event: Event) -> None:
        match event["kind"]:
            case "training_started":
                self.training = True
            case "step":
                self.step = event["step"]
            case "checkpoint":
                self.saved = event["step"]
            case "stopped_early":
                self.stopped_early, self.last_step, self.later_steps = True, event["step"], 0
            case "stop_requested" if not self.abandoned:
                self.stop = event
            case "rank_ended":
                self.ranks.setdefault(event["rank"], event)
            case "run_ended":
                self.over = True
            case "launcher_ended":
                self.finished[event["launcher"]] = event

    @property
    def abandoned(self) -> bool:
        return self.stop is not None and not self.stop["save"]

    def failures(self) -> list[Event]:
        return [event for event in (*self.ranks.values(), *self.finished.values()) if event.get("reason")]

    def warnings(self) -> list[str]:
        return list(dict.fromkeys(each["warning"] for each in self.finished.values() if each.get("warning")))

    def never_called(self) -> list[str]:
        """The patches that no rank called."""
        lists = [event.get("never_called", []) for event in self.ranks.values()]
        return [name for name in lists[0] if all(name in each for each in lists)] if lists else []

    def ending(self) -> Ending:
        if self.abandoned:
            return self._interrupted()
        if silent := [index for index in range(self.launchers) if index not in self.finished]:
            return Ending("failed", 1, f"launcher {silent[0]} died, or its node did", "died")
        if failures := self.failures():
            # A rank that raises stays until it is killed, so a death is never the result of another's error.
            return self._failed(next((each for each in failures if each.get("unreported")), failures[0]))
        if self.step < self.last_step or (self.later_steps and self.stop):
            return self._interrupted()
        return Ending(
            "ok", 0, reason="patience" if self.stopped_early else "phase" if self.later_steps else None
        )

    def _failed(self, event: Event) -> Ending:
        if event.get("exit_code") == 2 or "rank" not in event:
            return Ending("failed", event.get("exit_code", 1), event["cause"], event["reason"])
        rank = event["rank"]
        cause = f"rank {rank}{'' if event.get('unreported') else ':'} {event['cause']}"
        return Ending(
            "failed", 1, f"{cause}\nIts output is in {shown(rank_log(self.folder, rank))}", event["reason"]
        )

    def _interrupted(self) -> Ending:
        where = f"at step {self.step} of {self.last_step + self.later_steps}"
        if not self.stop:
            return Ending("interrupted", 1, f"the engine stopped {where}")
        number = signal.Signals[self.stop["signal"]]
        # A job that saved nothing would go round the queue for ever.
        code = REQUEUE if number == signal.SIGUSR1 and self.saved else 128 + number
        return Ending("interrupted", code, f"{number.name} {where}")
