"""A run's id and name in an experiment tracker. Its folder keeps them, so that they survive a resume and a move."""

import hashlib
import json
from pathlib import Path

from primus_core.events import iter_events
from primus_core.files import write_whole
from primus_core.model.hub import fetch_json

FILE = "trackers.json"


class TrackedRun:
    def __init__(self, folder: Path, tracker: str, name: str | None) -> None:
        """`name` is the user's, which replaces an earlier one."""
        self._folder, self._tracker = folder, tracker
        self._all = fetch_json(str(folder.absolute()), FILE, required=False)
        earlier = self._all.get(tracker, {})
        self.id: str | None = earlier.get("id")
        self.name: str = name or earlier.get("name") or folder.name

    def derived_id(self) -> str:
        """Also that of a run which logged to W&B before its folder kept the id."""
        began = next(iter_events(self._folder))["time"]
        return hashlib.sha256(f"{self._folder} {began}".encode()).hexdigest()[:16]

    def remember(self, identity: str) -> None:
        values = self._all | {self._tracker: {"id": identity, "name": self.name}}
        write_whole(self._folder / FILE, json.dumps(values, indent=2) + "\n")
