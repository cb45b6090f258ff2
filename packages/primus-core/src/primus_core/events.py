"""`events.jsonl`: the only channel out of a run."""

import fcntl
import json
import math
import os
import re
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from primus_core.errors import ConfigError
from primus_core.files import shown

SCHEMA = 1
FILE = "events.jsonl"
STEP_FIELDS = ("loss", "grad_norm", "lr", "seconds", "tokens_per_second", "tflops", "mfu", "peak_memory")
RESERVED = frozenset(("schema", "kind", "time", "step", "tokens", "total_tokens", *STEP_FIELDS))

type Event = dict[str, Any]


def metrics_of(event: Event) -> dict[str, float | None]:
    """The named metrics of a step or an evaluation, which are all of its further fields."""
    return {name: value for name, value in event.items() if name not in RESERVED}


def layer_figures(event: Event) -> Iterator[tuple[str, str, float]]:
    """The figure, layer and value of each number of a `layers` event. The busiest expert stands for its layer."""
    for figure in ("weight_norm", "grad_norm"):
        yield from (
            (figure, layer, norm) for layer, norm in event.get(figure, {}).items() if norm is not None
        )
    for layer, shares in event.get("expert_load", {}).items():
        yield "peak_expert_load", layer, max(shares) * len(shares)  # 1 is an even load


def append_event(folder: Path, kind: str, **fields: Any) -> None:
    # JSON has no NaN or infinity, and strict readers refuse Python's spelling of them.
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in fields.items()}
    line = json.dumps({"schema": SCHEMA, "kind": kind, "time": time.time(), **finite}) + "\n"
    with (folder / FILE).open("a+b") as stream:
        # Several processes write here, and on NFS appending alone is not atomic.
        fcntl.lockf(stream, fcntl.LOCK_EX)
        size = stream.seek(0, os.SEEK_END)
        torn = size and os.pread(stream.fileno(), 1, size - 1) != b"\n"
        stream.write((("\n" if torn else "") + line).encode())


def read_events(run: str | os.PathLike[str]) -> list[Event]:
    """Every event in a run folder, oldest first. Lines that a crash tore are left out."""
    return list(iter_events(run))


def iter_events(run: str | os.PathLike[str], kinds: Collection[str] = ()) -> Iterator[Event]:
    """Of all kinds, unless `kinds` names some. The lines of the others are not even parsed."""
    if not Path(run, FILE).is_file():
        raise ConfigError(f"{shown(Path(run))} is not a run folder: it has no {FILE}")
    named = re.compile("|".join(f'"{kind}"' for kind in kinds).encode())
    with Path(run, FILE).open("rb") as stream:
        events = (_parse(line) for line in stream if line.endswith(b"\n") and named.search(line))
        yield from (event for event in events if event and (not kinds or event["kind"] in kinds))


class EventFollower:
    """Reads events as they are written."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE
        self._offset = self._path.stat().st_size if self._path.exists() else 0

    def poll(self) -> list[Event]:
        if not self._path.exists():
            return []
        with self._path.open("rb") as stream:
            stream.seek(self._offset)
            whole, newline, _ = stream.read().rpartition(b"\n")
        self._offset += len(whole) + len(newline)
        return [event for line in whole.splitlines() if (event := _parse(line))]


def _parse(line: bytes) -> Event | None:
    try:
        event = json.loads(line)
    except ValueError:
        return None
    return event if isinstance(event, dict) and "kind" in event else None
