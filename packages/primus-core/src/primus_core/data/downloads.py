"""Copies of remote token shards on this machine, in a folder of bounded size.

Rows are drawn from all shards at once, so a cache that swapped shards in and out would fetch a whole one for
each row. This one keeps as many as fit, and the rows of the others are read by byte range.
"""

import fcntl
import os
import shutil
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from primus_core.config.data import Data
from primus_core.data.remote import RemoteFile
from primus_core.digests import digest_of
from primus_core.errors import PrimusError
from primus_core.files import cache_root, shown

# The folder may hold the user's own files too, so only these are ever removed.
_COPY, _DRAFT = ".primus-shard", ".primus-draft"


class Downloads:
    def __init__(self, data: Data) -> None:
        self.folder = Path(data.download_cache) if data.download_cache else cache_root() / "downloads"
        self._limit = int(data.download_cache_gib * 2**30)

    def read(self, file: RemoteFile, start: int, size: int) -> bytes:
        """From the copy, when there is one by now."""
        with suppress(FileNotFoundError), self._path(file).open("rb", buffering=0) as copy:
            if len(found := os.pread(copy.fileno(), size, start)) == size:
                return found
        return file.read(start, size)

    @contextmanager
    def filling(self, files: Sequence[RemoteFile]) -> Iterator[None]:
        """Download in the background, earlier files first."""
        if not (files and self._limit):
            yield
            return
        stop = threading.Event()
        thread = threading.Thread(target=self._fill_or_warn, args=(files, stop), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(5)

    def fill(self, files: Sequence[RemoteFile], stop: threading.Event) -> None:
        for file in self._reserve(files):
            # Another launcher that shares the folder has finished it, is at it, or has taken its room.
            with suppress(FileNotFoundError, BlockingIOError):
                self._download(file, stop)
            if stop.is_set():
                return

    def _fill_or_warn(self, files: Sequence[RemoteFile], stop: threading.Event) -> None:
        try:
            self.fill(files, stop)
        except (OSError, PrimusError) as error:
            print(
                f"warning: no more shards are copied to {shown(self.folder)}, and their rows are read from "
                f"the store: {error}",
                file=sys.stderr,
            )

    def _path(self, file: RemoteFile) -> Path:
        return self.folder / (digest_of([file.url, file.version])[:32] + _COPY)

    def _reserve(self, files: Sequence[RemoteFile]) -> list[RemoteFile]:
        """Make a draft of full size for each file that fits, so that other runs count its room as taken."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / "primus.lock"):
            held = {path: path.stat() for path in self.folder.iterdir() if path.suffix in (_COPY, _DRAFT)}
            # Checkpoints may be on the same disk.
            free = shutil.disk_usage(self.folder).free + sum(512 * each.st_blocks for each in held.values())
            room, kept = min(self._limit, free // 2), {}
            for file in dict.fromkeys(files):
                if file.size <= room:
                    room -= file.size
                    kept[self._path(file).stem] = file
            others = [path for path in held if path.stem not in kept]
            for path in sorted(others, key=lambda path: -held[path].st_mtime):  # the least recently used go
                room -= held[path].st_size
                if room < 0:
                    path.unlink()
            missing = []
            for file in kept.values():
                if (path := self._path(file)) in held and held[path].st_size == file.size:
                    path.touch()
                    continue
                path.unlink(missing_ok=True)
                with path.with_suffix(_DRAFT).open("ab") as draft:
                    draft.truncate(file.size)
                missing.append(file)
        return missing

    def _download(self, file: RemoteFile, stop: threading.Event) -> None:
        draft = self._path(file).with_suffix(_DRAFT)
        with draft.open("r+b") as stream:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for chunk in file.chunks():
                if stop.is_set():
                    return
                stream.write(chunk)
            stream.flush()
            os.fsync(stream.fileno())
            with FileLock(self.folder / "primus.lock"):
                # A draft that was removed and reserved again since is another file, and still empty.
                if os.path.samestat(os.fstat(stream.fileno()), draft.stat()):
                    draft.replace(self._path(file))
