"""Running a sweep, one `primus train` after another."""

import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from filelock import FileLock, Timeout

from primus_core.bench.grid import Case
from primus_core.bench.results import FILE, Result, read_results, write_results
from primus_core.errors import ConfigError
from primus_core.events import FILE as EVENTS
from primus_core.files import shown
from primus_core.launch.local import die_with_parent
from primus_core.report.history import History
from primus_core.terminal import duration


def run_sweep(cases: list[Case], folder: Path, judge: Callable[[Result], Result]) -> list[Result]:
    """Runs that `folder` has measured already are kept. After Ctrl-C, the rest stay `not run`."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise ConfigError(f"another sweep is using {shown(folder)}") from None
    with held:
        results = read_results(folder) if (folder / FILE).exists() else {}
        if lost := results.keys() - {case.name for case in cases}:
            problem = (
                f"{shown(folder)} holds another sweep, with the run {min(lost)!r}. Choose another --output."
            )
            raise ConfigError(problem)
        results = {case.name: judge(_kept(case, results.get(case.name))) for case in cases}
        write_results(folder, list(results.values()))
        for number, case in enumerate(cases, 1):
            _say(f"[{number}/{len(cases)}] {case.name}: ", end="")
            if results[case.name].measured:
                _say("measured earlier")
                continue
            began = time.monotonic()
            result = results[case.name] = judge(_run(case, folder, number))
            write_results(folder, list(results.values()))
            _say(f"{result.status} ({duration(time.monotonic() - began)})")
            if result.status == "interrupted":
                break
    return list(results.values())


def _kept(case: Case, earlier: Result | None) -> Result:
    same = earlier and earlier.measured and earlier.fingerprint == case.fingerprint
    return earlier if earlier and same else Result(case.name, "not run")


def _run(case: Case, sweep: Path, number: int) -> Result:
    if case.problem:
        return Result(case.name, "refused", case.problem)
    title = re.sub(r"[^A-Za-z0-9._=]+", "-", case.name)[:80]
    while (folder := sweep / f"{number:02}-{title}-{time.strftime('%Y%m%d-%H%M%S')}").exists():
        time.sleep(0.2)
    (folder / "logs").mkdir(parents=True)
    code, stopped = _train([*case.arguments, f"--output={folder}"], folder / "logs")
    history = History.read(folder) if (folder / EVENTS).exists() else History()
    result = Result(case.name, "ok", device=history.device, folder=folder.name, fingerprint=case.fingerprint)
    ended, speed = history.ended or {}, history.speed()
    # Only a run that finished is given figures.
    if ended.get("status") == "ok" and speed and history.last_step and not stopped:
        return replace(
            result, **asdict(speed), peak_memory=history.peak_memory, loss=history.last_step["loss"]
        )
    if stopped:
        return replace(result, status="interrupted")
    # A run that never started has no events, and its message is for the reader alone.
    said = (folder / "logs" / "errors.log").read_text(errors="replace").strip()[-600:]
    cause = ended.get("cause") or said.rpartition("error: ")[2] or f"exit code {code}"
    status = "refused" if code == 2 else "out of memory" if ended.get("reason") == "memory" else "failed"
    return replace(result, status=status, cause=cause)


def _train(arguments: list[str], logs: Path) -> tuple[int, bool]:
    """The exit code, and whether the user interrupted it."""
    command, stopped = [sys.executable, "-P", "-m", "primus_core", "train", *arguments], False
    with (logs / "console.log").open("wb") as out, (logs / "errors.log").open("wb") as err:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            start_new_session=True,
            preexec_fn=die_with_parent,
        )
    while True:
        try:
            return process.wait(), stopped
        except KeyboardInterrupt:
            stopped = True
            process.send_signal(signal.SIGINT)


def _say(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)
