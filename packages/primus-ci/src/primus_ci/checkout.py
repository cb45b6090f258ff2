"""Finds the file in this checkout that a report means, though it was written elsewhere."""

import os
import posixpath
from collections.abc import Container
from pathlib import Path

from primus_ci import git


def normalise(path: str) -> str:
    return posixpath.normpath(path.strip().replace("\\", "/"))


def is_absolute(path: str) -> bool:
    return path.startswith("/") or path[1:3] == ":/"


class Checkout:
    def __init__(self) -> None:
        self._cwd = Path.cwd()
        self.root = git.top(self._cwd) or self._cwd

    def find(self, written: str, also: Container[str] = ()) -> str | None:
        """The path from the root. `also` holds paths that count as present."""
        path = normalise(written)
        if not is_absolute(path):
            candidates = [normalise(f"{self._cwd.relative_to(self.root)}/{path}"), path]
        elif path.startswith(prefix := normalise(str(self.root)).rstrip("/") + "/"):
            return path.removeprefix(prefix)
        else:
            # Another machine's path: its longest tail that exists here. A bare name proves too little.
            parts = path.split("/")
            candidates = ["/".join(parts[start:]) for start in range(1, len(parts) - 1)]
        for name in candidates:
            # Unlike Path.is_file, this takes names that are too long to be a file's.
            if not name.startswith("../") and (name in also or os.path.isfile(self.root / name)):  # noqa: PTH113
                return name
        return None
