"""How the launchers of several nodes find each other in the run folder that they share.

The leader keeps rewriting a call until all have answered. A call that changes cannot be one that a dead
job left behind, and telling so needs no agreement between the nodes' clocks. In the same way, a node that
is still downloading or tokenizing keeps rewriting a heartbeat, and the others wait for as long as it does.
"""

import itertools
import platform
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from primus_core.cluster.launcher import Launcher, find_launcher
from primus_core.config.experiment import Experiment
from primus_core.errors import ConfigError, PrimusError
from primus_core.events import Event, EventFollower, append_event
from primus_core.files import shown, write_whole
from primus_core.plan import Plan
from primus_core.settings.dotted import flatten

_POLL_SECONDS = 0.25
_SHARED = "Every node must run the same command, with `output` on a file system that they all see."
_PREPARED = threading.Event()


def plan_file(folder: Path) -> Path:
    return folder / "logs" / "plan.json"


@contextmanager
def heartbeat(experiment: Experiment) -> Iterator[None]:
    """Show the other launchers that this one is making progress, until it reaches the rendezvous."""
    launcher = find_launcher(experiment)
    if launcher.count == 1 or not experiment.output:
        yield
        return
    _PREPARED.clear()
    file = _heartbeat_file(Path(experiment.output), launcher.index)
    seconds = experiment.launch.join_timeout / 4
    thread = threading.Thread(target=_beat, args=(file, min(seconds, 10)), daemon=True)
    thread.start()
    try:
        yield
    finally:
        _PREPARED.set()
        thread.join()


def _beat(file: Path, seconds: float) -> None:
    """Progress is processor time, of which even a slow download uses some and a stalled one none."""
    before = 0.0
    while not _PREPARED.wait(seconds):
        used = time.process_time() - time.thread_time()
        if used > before + seconds / 1000:
            write_whole(file, repr(used))
        before = used
    file.unlink(missing_ok=True)


def gather(folder: Path, launcher: Launcher, timeout: int) -> None:
    """As the leader, wait for the other launchers."""
    events, call, missing = EventFollower(folder), uuid.uuid4().hex, set(range(1, launcher.count))
    if not missing:
        return
    _PREPARED.set()
    try:
        for beat in _polls(timeout, lambda: (_heartbeat_file(folder, index) for index in missing)):
            write_whole(_call_file(folder), f"{call} {beat}")
            for event in events.poll():
                if event["kind"] == "launcher_joined" and event["call"] == call:
                    if event["problem"]:
                        raise ConfigError(event["problem"])
                    missing.discard(event["launcher"])
            if not missing:
                return
            if beat == 20:
                print(f"Waiting for {_named(missing, launcher)}...", flush=True)
    finally:
        _call_file(folder).unlink(missing_ok=True)
    raise PrimusError(f"{_named(missing, launcher)} did not join within {timeout} s. {_SHARED}")


def join(own: Plan, launcher: Launcher, timeout: int) -> tuple[Plan, EventFollower]:
    """Answer the leader's call. Returns its plan, and the events from before any rank starts."""
    folder = own.output
    _PREPARED.set()
    first = _read(_call_file(folder))
    calls = (_read(_call_file(folder)) for _ in _polls(timeout, lambda: [_heartbeat_file(folder, 0)]))
    if not (call := next((now for now in calls if now not in ("", first)), "")):
        raise PrimusError(f"node 0 did not call within {timeout} s in {shown(folder)}. {_SHARED}")
    plan, events = Plan.model_validate_json(plan_file(folder).read_text()), EventFollower(folder)
    problem = _difference(own, plan, launcher)
    fields = {"launcher": launcher.index, "host": platform.node(), "call": call.split()[0]}
    append_event(folder, "launcher_joined", **fields, problem=problem)
    if problem:
        raise ConfigError(problem)
    return plan, events


def await_event(folder: Path, events: EventFollower, kind: str, timeout: int) -> list[Event]:
    """The events from the next one of this kind on."""
    for _ in _polls(timeout, lambda: [_call_file(folder)]):  # the leader may be waiting for a third node
        if found := list(itertools.dropwhile(lambda event: event["kind"] != kind, events.poll())):
            return found
    raise PrimusError(f"node 0 has not answered for {timeout} s. Its own output says why.")


def _difference(own: Plan, leader: Plan, launcher: Launcher) -> str | None:
    # `env` may rightly differ, as in the name of a network interface.
    ours, theirs = (
        flatten(each.experiment | {"env": {}, "ranks": each.layout.world_size, "device": each.machine.device})
        for each in (own, leader)
    )
    keys = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    changes = ", ".join(f"{key} is {ours.get(key)}, not {theirs.get(key)}" for key in keys)
    return (
        f"{_named({launcher.index}, launcher)} ({platform.node()}) differs from the first: {changes}"
        if keys
        else None
    )


def _named(indices: set[int], launcher: Launcher) -> str:
    what = "node" if launcher.local_rank is None else "rank"
    return f"{what}{'s' * (len(indices) > 1)} {', '.join(map(str, sorted(indices)))}"


def _polls(timeout: int, signs_of_progress: Callable[[], Iterable[Path]]) -> Iterator[int]:
    """Ends when none of these files has changed for `timeout` seconds."""
    count, quiet, seen = itertools.count(), 0.0, list[str]()
    while quiet < timeout:
        yield next(count)
        time.sleep(_POLL_SECONDS)
        before, seen = seen, [_read(path) for path in signs_of_progress()]
        quiet = quiet + _POLL_SECONDS if seen == before else 0


def _heartbeat_file(folder: Path, launcher: int) -> Path:
    return folder / "logs" / f".heartbeat-{launcher}"


def _call_file(folder: Path) -> Path:
    return folder / "logs" / ".call"


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:  # not there yet, or on NFS replaced under our hands
        return ""
