"""Watching this launcher's ranks until the whole job has ended.

Whatever one launcher learns, it writes as an event, so that all of them act on the same facts.
"""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from subprocess import Popen
from typing import Any

from primus_core.config.launch import START_SECONDS
from primus_core.config.secrets import redact
from primus_core.events import Event, append_event
from primus_core.files import shown
from primus_core.launch.local import launcher_log
from primus_core.launch.progress import Progress
from primus_core.launch.ranks import Ranks, stack_log

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
# How long the other launchers may take to answer a failure, and the ranks to exit once they have finished.
_ANSWER_SECONDS = 30
_TEARDOWN_SECONDS = 120


class Supervisor:
    def __init__(
        self,
        progress: Progress,
        index: int,
        processes: int,
        hang_timeout: int,
        read: Callable[[], list[Event]],
        say: Callable[[str], None],
        private: dict[str, str],
    ) -> None:
        """`processes` counts this launcher's own. `read` returns the events written since its last call."""
        self._progress, self._index, self._processes = progress, index, processes
        self._hang_timeout, self._read, self._say = hang_timeout, read, say
        self._ranks, self._private = Ranks(), private
        self._signals: list[tuple[int, float]] = []
        self._asked = False
        # Counted in polls, so that the time for which a job was suspended does not make it a hung one.
        self._quiet = 0.0
        self._poll_seconds = 0.05 if progress.launchers == 1 else 0.25

    def watch(self, start: Callable[[], Popen[bytes]]) -> None:
        """Returns only when no rank is left, however the run ends."""
        with self._catching_signals():
            process = start()
            try:
                while (outcome := self._look(process)) is None:
                    self._pause()
                self._write("launcher_ended", **outcome)
                # Ranks are killed only once every launcher has seen which of its own died first.
                self._wait_for_the_others()
                if self._progress.failures() and self._worth_dumping():
                    self._ranks.dump_stacks(self._progress.folder)
            finally:
                self._ranks.kill()
                process.kill()
                process.wait()
                self._ranks.wait()

    def _look(self, process: Popen[bytes]) -> dict[str, Any] | None:
        """The fields of `launcher_ended`, or None while the ranks should go on."""
        progress = self._progress
        # In this order: a rank is dead before its peers can report losing it, and has written all that it
        # will write before it is dead.
        code = process.poll()
        self._catch_up()
        failed, gone = bool(progress.failures()), self._ranks.gone()
        self._catch_up()
        self._pass_on_signals()
        for rank in gone:
            if rank not in progress.ranks:
                self._report_death(rank, process)
                failed = True
        if failed or progress.abandoned or progress.over:
            return {}
        if (
            len(self._ranks.pids.keys() & progress.ranks.keys()) == self._processes
            and not progress.failures()
        ):
            if code is not None:
                crashed = f"a worker exited with code {code} after training had finished"
                return {"warning": crashed} if code else {}
            if self._quiet > min(_TEARDOWN_SECONDS, self._hang_timeout or _TEARDOWN_SECONDS):
                return {"warning": "a worker did not exit after training had finished, and was killed"}
        elif code is not None and not progress.failures():
            log = launcher_log(progress.folder, self._index)
            said = redact(log.read_text(errors="replace"), self._private) if log.exists() else ""
            tail = "".join(said.strip().splitlines()[-1:])
            what = "torchrun stopped" if self._ranks.pids else "the ranks did not start"
            return {"reason": "died", "cause": f"{what} (exit code {code}): {tail}\nSee {shown(log)}"}
        elif self._hung():
            return self._hang()
        return None

    def _wait_for_the_others(self) -> None:
        progress, waited = self._progress, 0.0
        while len(progress.finished) < progress.launchers and waited < _ANSWER_SECONDS and not progress.over:
            self._pause()
            self._catch_up()
            self._pass_on_signals()
            if progress.failures() or progress.abandoned or self._quiet > _TEARDOWN_SECONDS:
                waited += self._poll_seconds

    def _pause(self) -> None:
        time.sleep(self._poll_seconds)
        self._quiet += self._poll_seconds

    def _catch_up(self) -> None:
        for event in self._read():
            self._quiet = 0.0
            self._progress.add(event)
            if event["kind"] == "rank_started" and event["launcher"] == self._index:
                self._ranks.pids[event["rank"]] = event["pid"]

    def _write(self, kind: str, **fields: Any) -> None:
        append_event(self._progress.folder, kind, launcher=self._index, **fields)
        self._catch_up()

    def _pass_on_signals(self) -> None:
        progress = self._progress
        if self._signals:
            first, asked_at = self._signals[0]
            # Wrappers such as `uv run` pass on a signal that this process has also had directly.
            again = any(number == signal.SIGINT and at > asked_at + 0.5 for number, at in self._signals)
            if not progress.stop or (again and not progress.abandoned):
                name = signal.Signals(first).name
                self._write("stop_requested", signal=name, save=progress.training and not again)
        if progress.stop and not progress.abandoned and not self._asked:
            self._asked = True
            self._say("Stopping after this step. Interrupt again to stop at once, without saving.")
            self._ranks.send(signal.SIGTERM)

    def _report_death(self, rank: int, process: Popen[bytes]) -> None:
        code = process.wait() if self._processes == 1 else 0
        reason, cause = "died", "died without reporting why."
        if code < 0:
            cause = f"was ended by signal {-code} ({signal.strsignal(-code)})."
        if self._ranks.ran_out_of_memory():
            reason, cause = "memory", f"{cause} The machine ran out of memory."
        self._write("rank_ended", rank=rank, exit_code=1, reason=reason, cause=cause, unreported=True)

    def _hung(self) -> bool:
        limit = self._hang_timeout if self._progress.training else max(self._hang_timeout, START_SECONDS)
        return self._hang_timeout > 0 and self._quiet > limit

    def _hang(self) -> dict[str, Any]:
        progress = self._progress
        when = f"after step {progress.step}" if progress.training else "while starting"
        cause = (
            f"the ranks hung {when}: nothing happened for {self._quiet:.0f} s (see launch.hang_timeout).\n"
            f"Every rank's stack is in {shown(stack_log(progress.folder, 0).parent)}"
        )
        return {"reason": "hung", "cause": cause}

    def _worth_dumping(self) -> bool:
        """A collective that timed out is a hang too, and the rank that says so is not the one at fault."""
        reasons = {event["reason"] for event in self._progress.failures()}
        return "hung" in reasons or (self._progress.training and bool(reasons & {"crashed", "died"}))

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def note(number: int, frame: object) -> None:
            self._signals.append((number, time.monotonic()))

        # Under nohup, SIGHUP is ignored and must stay so.
        wanted = [n for n in _STOP_SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
        if (
            threading.current_thread() is not threading.main_thread()
        ):  # Python gives signals to that one alone
            wanted = []
        before = {number: signal.signal(number, note) for number in wanted}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
