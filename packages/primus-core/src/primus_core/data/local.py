"""Byte ranges of local files, of which there may be more than a process can hold open."""

import functools
import os
import weakref
from pathlib import Path

from primus_core.errors import ConfigError
from primus_core.files import shown


class LocalFile:
    """Not mapped into memory: a map holds a descriptor, and keeps each page that it has read resident."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._stamp: tuple[int, int] | None = None

    @property
    def size(self) -> int:
        return Path(self.path).stat().st_size

    def read(self, start: int, size: int) -> bytes:
        try:
            opened = _opened(self)  # held, so that no other thread can close it during the read
            found = os.pread(opened.descriptor, size, start)
        except OSError as error:
            raise ConfigError(f"{shown(self.path)}: cannot read this file: {error.strerror}") from error
        if len(found) != size:
            raise ConfigError(f"{shown(self.path)} is cut short")
        return found

    def check_unchanged(self, status: os.stat_result) -> None:
        stamp = status.st_size, status.st_mtime_ns
        if self._stamp not in (None, stamp):
            raise ConfigError(f"{shown(self.path)} was changed while it was being read. Start again.")
        self._stamp = stamp


class _Opened:
    def __init__(self, file: LocalFile) -> None:
        self.descriptor = os.open(file.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        file.check_unchanged(os.fstat(self.descriptor))


_opened = functools.lru_cache(maxsize=128)(_Opened)
