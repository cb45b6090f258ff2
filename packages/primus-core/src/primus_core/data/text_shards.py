"""An entry's text files, in the groups that are tokenized and cached together."""

import hashlib
import sys
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from primus_core.data.cache import TokenCache
from primus_core.data.entries import Entry
from primus_core.data.records import format_of
from primus_core.data.remote import RemoteFile
from primus_core.digests import digest_of, each_in_parallel, file_digest
from primus_core.errors import PrimusError
from primus_core.files import LocalCopy

_SMALL_BYTES = 2**20
_MANY_FILES = 1000
_MEAN_GROUP = 512


def size_of(path: Path, remote: Mapping[Path, RemoteFile]) -> int:
    return remote[path].size if path in remote else path.stat().st_size


def groups_of(entry: Entry, *, conversations: bool) -> list[tuple[Path, ...]]:
    """Each file alone, except runs of small ones that are single documents or come in thousands.

    A run ends where a hash of the name says so, so that a new file changes only its own.
    """
    texts = entry.texts
    if conversations:  # they are packed across files, and a column need be in only one of them
        return [texts] if texts else []
    groups: list[list[Path]] = []
    extendable = False
    for path in texts:
        joins = len(texts) > _MANY_FILES or format_of(path) in ("text", "json")
        small = joins and size_of(path, entry.remote) < _SMALL_BYTES
        if not (small and extendable):
            groups.append([])
        groups[-1].append(path)
        extendable = (
            small and zlib.crc32(bytes(path.relative_to(entry.root or path.parent))) % _MEAN_GROUP > 0
        )
    return list(map(tuple, groups))


class TextFiles:
    """Hashes text files wherever they are. With a folder, it keeps what it downloads for that there."""

    def __init__(
        self, remote: Mapping[Path, RemoteFile], cache: TokenCache, folder: Path | None = None
    ) -> None:
        self._remote, self._cache, self._folder = remote, cache, folder

    def digests(self, paths: Sequence[Path]) -> dict[Path, str]:
        return dict(zip(paths, each_in_parallel(self._digest, paths), strict=True))

    def local(self, paths: Sequence[Path]) -> tuple[Path, ...]:
        return tuple(each_in_parallel(self._local, paths))

    def _digest(self, path: Path) -> str:
        if not (file := self._remote.get(path)):
            return file_digest(path, self._cache.folder)

        def work() -> str:
            if self._folder:
                with self._local(path).open("rb") as copy:
                    return hashlib.file_digest(copy, "sha256").hexdigest()
            digest = hashlib.sha256()
            for chunk in _announced(file):
                digest.update(chunk)
            return digest.hexdigest()

        return file.sha256 or str(self._cache.remembered(["sha256", file.url, file.version], work))

    def _local(self, path: Path) -> Path:
        if not (file := self._remote.get(path)):
            return path
        assert self._folder
        copy = LocalCopy(self._folder, digest_of(file.url)[:16], path.name)
        copy.url = file.url
        if not copy.exists():
            try:
                copy.parent.mkdir()
                with copy.open("wb") as stream:
                    stream.writelines(_announced(file))
            except OSError as error:
                problem = f"cannot copy {file.url} to {self._folder}: {error.strerror}."
                raise PrimusError(f"{problem} TMPDIR names another folder.") from error
        return copy


@contextmanager
def copying(remote: Mapping[Path, RemoteFile], cache: TokenCache) -> Iterator[TextFiles]:
    with tempfile.TemporaryDirectory(prefix="primus-") as folder:
        yield TextFiles(remote, cache, Path(folder))


def _announced(file: RemoteFile) -> Iterator[bytes]:
    if file.size >= _SMALL_BYTES:
        print(f"Downloading {file.url} ({file.size / 1e6:,.1f} MB)", file=sys.stderr)
    return file.chunks()
