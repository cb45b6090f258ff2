"""Watching the ranks until the run ends, and saying how it ended."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from primus_core.files import shown
from primus_core.run.events import Event
from primus_core.run.folder import rank_log

_POLL_SECONDS = 0.05
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Process(Protocol):
    """The process that the ranks run in, or under."""

    def poll(self) -> int | None: ...

    def kill(self) -> None: ...

    def wait(self) -> int: ...


@dataclass(frozen=True)
class Ending:
    status: str
    exit_code: int
    cause: str | None = None
    warning: str | None = None


@dataclass
class Supervisor:
    folder: Path
    processes: int
    last_step: int
    read: Callable[[], list[Event]]
    """Returns the events written since its last call."""
    say: Callable[[str], None]
    step: int = 0
    _training: bool = False
    _pids: dict[int, int] = field(default_factory=dict)
    _ended: dict[int, Event] = field(default_factory=dict)
    _signals: list[int] = field(default_factory=list)

    def watch(self, start: Callable[[], Process]) -> Ending:
        """Returns only when no rank is left, however the run ends."""
        with self._catching_signals():
            process = start()
            try:
                return self._watch(process)
            finally:
                self._signal_ranks(signal.SIGKILL)
                process.kill()
                process.wait()
                deadline = time.monotonic() + 30
                while any(map(_alive, self._pids.values())) and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)

    def never_called(self) -> list[str]:
        """The patches that no rank called."""
        lists = [event.get("never_called", []) for event in self._ended.values()]
        return [name for name in lists[0] if all(name in each for each in lists)] if lists else []

    def _watch(self, process: Process) -> Ending:
        asked_at: float | None = None
        while True:
            # In this order: a rank seen dead has already written whatever it was going to write.
            code = process.poll()
            dead = [rank for rank, pid in self._pids.items() if not _alive(pid)]
            self._catch_up()
            if self._signals and asked_at is None and self._training:
                asked_at = time.monotonic()
                self.say("Stopping after this step. Interrupt again to stop at once, without saving.")
                self._signal_ranks(signal.SIGTERM)
            elif self._signals and asked_at is None:
                return self._interrupted()
            elif asked_at is not None and time.monotonic() - asked_at < 0.5:
                # Wrappers such as `uv run` pass on a signal that this process has also had directly.
                del self._signals[1:]
            elif signal.SIGINT in self._signals[1:]:
                return self._interrupted()
            if failure := self._failure(dead, process):
                return failure
            if code is not None:
                return self._finished(code)
            time.sleep(_POLL_SECONDS)

    def _catch_up(self) -> None:
        for event in self.read():
            match event["kind"]:
                case "rank_started":
                    self._pids[event["rank"]] = event["pid"]
                case "rank_ended":
                    self._ended[event["rank"]] = event
                case "training_started":
                    self._training = True
                case "step":
                    self.step = event["step"]

    def _failure(self, dead: list[int], process: Process) -> Ending | None:
        reported = [event for event in self._ended.values() if event["exit_code"]]
        if reported and not dead:
            # A rank that lost its peer may be quicker to report than this loop is to see the peer go.
            dead = [rank for rank, pid in self._pids.items() if not _alive(pid)]
            self._catch_up()
        if silent := [rank for rank in dead if rank not in self._ended]:
            # Once one rank has failed and gone, torchrun ends the others.
            if not any(event["rank"] in dead for event in reported) or self._lost_peer(reported):
                code = process.wait() if self.processes == 1 else 0
                how = (
                    f"was ended by {signal.Signals(-code).name}" if code < 0 else "died without reporting why"
                )
                hint = " The system does that when it runs out of memory." if code == -signal.SIGKILL else ""
                return Ending("failed", 1, f"rank {silent[0]} {how}.{hint}{self._log_of(silent[0])}")
        if not reported:
            return None
        first = reported[0]
        if first["exit_code"] == 2:
            return Ending("failed", 2, first["cause"])
        return Ending("failed", 1, f"rank {first['rank']}: {first['cause']}{self._log_of(first['rank'])}")

    def _lost_peer(self, reported: list[Event]) -> bool:
        return all("by peer" in event["cause"] or "remote process" in event["cause"] for event in reported)

    def _finished(self, code: int) -> Ending:
        if len(self._ended) < self.processes:
            log = self.folder / "logs" / "launcher.log"
            tail = log.read_text(errors="replace").strip().splitlines()[-1:] if log.exists() else []
            return Ending("failed", 1, f"the ranks did not start: {''.join(tail)}\nSee {shown(log)}")
        if self.step < self.last_step:
            return self._interrupted()
        crashed = f"a worker exited with code {code} after training had finished" if code else None
        return Ending("ok", 0, warning=crashed)

    def _interrupted(self) -> Ending:
        where = f"at step {self.step} of {self.last_step}"
        if not self._signals:
            return Ending("interrupted", 1, f"the engine stopped {where}")
        return Ending(
            "interrupted", 128 + self._signals[0], f"{signal.Signals(self._signals[0]).name} {where}"
        )

    def _log_of(self, rank: int) -> str:
        return f"\nIts output is in {shown(rank_log(self.folder, rank))}"

    def _signal_ranks(self, number: int) -> None:
        for pid in filter(_alive, self._pids.values()):
            # Each rank leads a process group, which also holds its compile and data workers.
            with suppress(ProcessLookupError):
                (os.killpg if number == signal.SIGKILL else os.kill)(pid, number)

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        # Under nohup, SIGHUP is ignored and must stay so.
        wanted = [n for n in _STOP_SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
        before = {n: signal.signal(n, lambda number, _: self._signals.append(number)) for n in wanted}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def _alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False
