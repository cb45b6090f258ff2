"""The token cache, and what an entry records beside its tokens: the fate of the records, and each file's size."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from primus_core.config.data import Data
from primus_core.data import remote
from primus_core.data.remote import RemoteFile
from primus_core.digests import digest_of
from primus_core.errors import ConfigError
from primus_core.files import cache_root, is_url, write_whole

# Of the files' format, and part of the cache's path.
CACHE_VERSION = 1
_PARTS = (".bin", ".idx", ".mask", ".pos", ".per_token", ".per_sample", ".images", ".image_index")


@dataclass
class Counts:
    """Of records. Those that are kept whole, truncated and dropped add up to all."""

    kept: int = 0
    truncated: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    """By reason."""
    remarks: dict[str, int] = field(default_factory=dict)
    """Of records that were kept."""
    first: dict[str, str] = field(default_factory=dict)
    """The place of the first record that was `truncated`, and of the first with each reason or remark."""
    metadata: list[str] = field(default_factory=list)
    """The fields that were not read."""
    special_tokens: int = 0
    """Spelled out inside documents."""

    def drop(self, reason: str, place: str) -> None:
        self.dropped[reason] = self.dropped.get(reason, 0) + 1
        self.first.setdefault(reason, place)

    def remark(self, remark: str, place: str) -> None:
        self.remarks[remark] = self.remarks.get(remark, 0) + 1
        self.first.setdefault(remark, place)

    def add(self, later: "Counts") -> None:
        """Take in those of the next shard."""
        self.kept += later.kept
        self.truncated += later.truncated
        self.special_tokens += later.special_tokens
        for mine, theirs in ((self.dropped, later.dropped), (self.remarks, later.remarks)):
            mine.update({name: mine.get(name, 0) + count for name, count in theirs.items()})
        self.first = later.first | self.first
        self.metadata = sorted({*self.metadata, *later.metadata})

    def total(self) -> int:
        return self.kept + self.truncated + sum(self.dropped.values())

    def losses(self) -> list[str]:
        """A phrase for each way in which records were cut, left out or remarkable."""
        found = [(self.truncated, "truncated to data.seq_length", "truncated")] * bool(self.truncated)
        found += [(count, f"dropped: {reason}", reason) for reason, count in self.dropped.items()]
        found += [(count, remark, remark) for remark, count in self.remarks.items()]
        special = f"{self.special_tokens:,} special tokens inside documents, which stay tokens"
        phrases = [f"{count:,} {phrase} (first: {self.first[key]})" for count, phrase, key in found]
        return phrases + [special] * bool(self.special_tokens)


class TokenCache:
    """`data.cache`: a folder here, or one in an object store."""

    def __init__(self, data: Data) -> None:
        self._url = (
            f"{data.cache.rstrip('/')}/v{CACHE_VERSION}" if data.cache and is_url(data.cache) else None
        )
        root = Path(data.cache) if data.cache and not self._url else cache_root() / "tokens"
        self.folder = root / f"v{CACHE_VERSION}"
        """On this machine. Beside an object store it holds only locks and remembered values."""

    def prefix(self, key: str) -> str:
        return f"{self._url or self.folder}/{key[:32]}"

    def has(self, prefix: str) -> bool:
        if not self._url:
            return is_complete(prefix)
        return all(prefix + part in self.listed for part in (".bin", ".idx", ".json"))

    @cached_property
    def listed(self) -> dict[str, RemoteFile]:
        """The entries' files in an object store. An upload appears whole or not at all."""
        return {each.url: each for each in remote.list_files(f"{self._url}/*")} if self._url else {}

    def counts(self, prefix: str) -> Counts:
        if not self._url:
            return read_counts(prefix)
        file = self.listed[prefix + ".json"]
        return _counts(self.remembered([file.url, file.version], lambda: _read_json(file), shared=False))

    @contextmanager
    def writing(self, prefix: str, *, wait: bool) -> Iterator[str | None]:
        """The local prefix at which to write an entry, or None when another process has done that meanwhile.

        Without `wait`, raises `filelock.Timeout` when another is still at it.
        """
        name = Path(prefix).name
        lock = self.folder / f"{name}.lock"
        tried_before = lock.exists()
        with FileLock(lock, blocking=wait):
            if self._url and (done := remote.find_file(prefix + ".json")) and done.url not in self.listed:
                self._look_up(prefix)
            if self.has(prefix):
                yield None
            elif self._url:
                with tempfile.TemporaryDirectory(prefix="primus-") as folder:
                    yield f"{folder}/{name}"
                    for part in (".bin", ".idx", ".json"):
                        remote.upload(Path(folder, name + part), prefix + part)
                self._look_up(prefix)
            else:
                for draft in self.folder.glob(f".{name}.*") if tried_before else ():  # a killed process's
                    draft.unlink()
                yield prefix

    def remembered(self, stamp: list[str], work: Callable[[], Any], *, shared: bool = True) -> Any:
        """What `work` gave for this stamp before, here or, if `shared`, on any machine that uses this cache."""
        name = f"remembered/{digest_of(stamp)}"
        path, url = self.folder / name, f"{self._url}/{name}" if self._url and shared else None
        with suppress(OSError, ValueError):
            return json.loads(path.read_text())
        stored = remote.find_file(url) if url else None
        value = _read_json(stored) if stored else work()
        # A cache that is read-only for this user costs time, and changes no result.
        with suppress(OSError, ConfigError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(value))
            if url and not stored:
                with tempfile.NamedTemporaryFile("w") as copy:  # another process may be writing `path`
                    print(json.dumps(value), file=copy, flush=True)
                    remote.upload(Path(copy.name), url)
        return value

    def _look_up(self, prefix: str) -> None:
        found = (remote.find_file(prefix + part) for part in (".bin", ".idx", ".json"))
        self.listed.update({each.url: each for each in found if each})


def _read_json(file: RemoteFile) -> Any:
    return json.loads(file.read(0, file.size))


def read_counts(prefix: str) -> Counts:
    return _counts(json.loads(Path(prefix + ".json").read_text()))


def _counts(stored: dict[str, Any]) -> Counts:
    return Counts(**{name: value for name, value in stored.items() if name != "sizes"})


def finish(prefix: str, counts: Counts) -> None:
    write_whole(Path(prefix + ".json"), json.dumps(asdict(counts) | {"sizes": _sizes(prefix)}))


def is_complete(prefix: str) -> bool:
    """Whether the entry was finished, and none of its files has since been deleted or cut short."""
    try:
        return bool(json.loads(Path(prefix + ".json").read_text()).get("sizes") == _sizes(prefix))
    except (FileNotFoundError, ValueError):
        return False


def _sizes(prefix: str) -> dict[str, int]:
    return {part: path.stat().st_size for part in _PARTS if (path := Path(prefix + part)).exists()}
