"""How the launchers of several nodes find each other in the run folder that they share.

The leader keeps rewriting a call until all have answered. A call that changes cannot be one that a dead
job left behind, and telling so needs no agreement between the nodes' clocks.
"""

import itertools
import platform
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from primus_core.backend.plan import Plan
from primus_core.config.keys import flatten
from primus_core.errors import ConfigError, PrimusError
from primus_core.files import shown, write_whole
from primus_core.launch.place import Place
from primus_core.run.events import Event, EventFollower, append_event

_POLL_SECONDS = 0.25
_SHARED = "Every node must run the same command, with `output` on a file system that they all see."


def plan_file(folder: Path) -> Path:
    return folder / "logs" / "plan.json"


def gather(folder: Path, place: Place, timeout: int) -> None:
    """As the leader, wait for the other launchers."""
    events, call, missing = EventFollower(folder), uuid.uuid4().hex, set(range(1, place.launchers))
    if not missing:
        return
    try:
        for beat in _polls(timeout):
            write_whole(_call_file(folder), f"{call} {beat}")
            for event in events.poll():
                if event["kind"] == "launcher_joined" and event["call"] == call:
                    if event["problem"]:
                        raise ConfigError(event["problem"])
                    missing.discard(event["launcher"])
            if not missing:
                return
            if beat == 20:
                print(f"Waiting for {_named(missing, place)}...", flush=True)
    finally:
        _call_file(folder).unlink(missing_ok=True)
    raise PrimusError(f"{_named(missing, place)} did not join within {timeout} s. {_SHARED}")


def join(own: Plan, place: Place, timeout: int) -> tuple[Plan, EventFollower]:
    """Answer the leader's call. Returns its plan, and the events from before any rank starts."""
    folder = own.output
    first = _read_call(folder)
    if not (
        call := next((now for _ in _polls(timeout) if (now := _read_call(folder)) not in ("", first)), "")
    ):
        raise PrimusError(f"node 0 did not call within {timeout} s in {shown(folder)}. {_SHARED}")
    plan, events = Plan.model_validate_json(plan_file(folder).read_text()), EventFollower(folder)
    problem = _difference(own, plan, place)
    fields = {"launcher": place.index, "host": platform.node(), "call": call.split()[0], "problem": problem}
    append_event(folder, "launcher_joined", **fields)
    if problem:
        raise ConfigError(problem)
    return plan, events


def await_event(events: EventFollower, kind: str, timeout: int) -> list[Event]:
    """The events from the next one of this kind on."""
    for _ in _polls(timeout):
        if found := list(itertools.dropwhile(lambda event: event["kind"] != kind, events.poll())):
            return found
    raise PrimusError(f"node 0 has not answered for {timeout} s. Its own output says why.")


def _difference(own: Plan, leader: Plan, place: Place) -> str | None:
    # `env` may rightly differ, as in the name of a network interface.
    ours, theirs = (
        flatten(each.experiment | {"env": {}, "ranks": each.layout.world_size, "device": each.machine.device})
        for each in (own, leader)
    )
    keys = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    changes = ", ".join(f"{key} is {ours.get(key)}, not {theirs.get(key)}" for key in keys)
    return (
        f"{_named({place.index}, place)} ({platform.node()}) differs from the first: {changes}"
        if keys
        else None
    )


def _named(indices: set[int], place: Place) -> str:
    what = "node" if place.local_rank is None else "rank"
    return f"{what}{'s' * (len(indices) > 1)} {', '.join(map(str, sorted(indices)))}"


def _polls(timeout: int) -> Iterator[int]:
    for beat in range(int(timeout / _POLL_SECONDS)):
        yield beat
        time.sleep(_POLL_SECONDS)


def _call_file(folder: Path) -> Path:
    return folder / "logs" / ".call"


def _read_call(folder: Path) -> str:
    try:
        return _call_file(folder).read_text()
    except OSError:  # not there yet, or on NFS replaced under our hands
        return ""
