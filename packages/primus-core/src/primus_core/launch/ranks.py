"""The processes of this launcher's ranks. They are torchrun's children, so we cannot wait for them."""

import os
import signal
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

DUMP_SIGNAL = signal.SIGUSR2
_PF_EXITING = 0x4


def stack_log(folder: Path, rank: int) -> Path:
    return folder / "logs" / "stacks" / f"rank-{rank}.log"


class Ranks:
    def __init__(self) -> None:
        self.pids: dict[int, int] = {}
        # The count is the whole machine's, so only that of the last few looks says anything about a rank.
        self._oom_kills = deque([_oom_kills()], maxlen=40)

    def gone(self) -> list[int]:
        """Includes those on their way out, whose peers may already have seen the connection close."""
        self._oom_kills.append(_oom_kills())
        return [rank for rank, pid in self.pids.items() if _state(pid) != "running"]

    def ran_out_of_memory(self) -> bool:
        return _oom_kills() > self._oom_kills[0]

    def send(self, number: int) -> None:
        for pid in self.pids.values():
            if _state(pid) == "running":
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

    def dump_stacks(self, folder: Path) -> None:
        logs = [stack_log(folder, rank) for rank in self.pids.keys() - self.gone()]
        sizes = [log.stat().st_size for log in logs]
        self.send(DUMP_SIGNAL)
        _wait_until(lambda: all(log.stat().st_size > size for log, size in zip(logs, sizes, strict=True)), 5)
        time.sleep(0.1)  # from a dump's first line to its last

    def kill(self) -> None:
        for pid in self.pids.values():
            # Each rank leads a process group, whose compile and data workers may have outlived it.
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)

    def wait(self) -> None:
        _wait_until(lambda: all(_state(pid) == "dead" for pid in self.pids.values()), 30)


def _wait_until(done: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not done() and time.monotonic() < deadline:
        time.sleep(0.02)


def _state(pid: int) -> str:
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return "dead"
    return "dead" if fields[0] in "ZX" else "exiting" if int(fields[6]) & _PF_EXITING else "running"


def _oom_kills() -> int:
    """Sandboxed kernels keep no such count."""
    counts = Path("/proc/vmstat")
    lines = counts.read_text().splitlines() if counts.exists() else []
    return next((int(line.split()[1]) for line in lines if line.startswith("oom_kill ")), 0)
