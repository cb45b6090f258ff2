"""Telling files apart by their content."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, cast

from primus_core.files import cache_root, reading, write_whole

_REMEMBERED_BYTES = 2**20
_THREADS = 32  # they wait for a disk or a network
BLOCKS, _BLOCK_BYTES = 32, 2**15


class Readable(Protocol):
    """A file that is read by byte range, here or in an object store."""

    @property
    def size(self) -> int: ...

    def read(self, start: int, size: int) -> bytes: ...


def digest_of(values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def file_stamp(path: Path, stat: os.stat_result) -> str:
    """Changes whenever the file is touched."""
    return f"{path.resolve()} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def file_digest(path: Path, cache: Path | None = None) -> str:
    """That of a large file is remembered in `cache` until the file is touched."""
    with reading(path) as stream:
        stat = os.fstat(stream.fileno())
        name = hashlib.sha256(file_stamp(path, stat).encode(errors="surrogateescape")).hexdigest()
        memo = (cache or cache_root()) / "digests" / name
        if memo.exists() and memo.stat().st_size == 64:
            return memo.read_text()
        digest: str = hashlib.file_digest(cast(Any, stream), "sha256").hexdigest()
    if stat.st_size > _REMEMBERED_BYTES:
        write_whole(memo, digest)
    return digest


def sampled_digest(path: Path, blocks: int = BLOCKS) -> str:
    with reading(path) as stream:
        file = stream.fileno()
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_RANDOM)
        digest = sample_bytes(
            os.fstat(file).st_size, lambda start, count: os.pread(file, count, start), blocks
        )
        # The samples of thousands of shards would fill gigabytes of page cache, and are not read again.
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
    return digest


def sample_bytes(size: int, read: Callable[[int, int], bytes], blocks: int = BLOCKS) -> str:
    """A digest of a file's size and of evenly spaced blocks from its start to its end: by default, a mebibyte."""
    digest, last = hashlib.sha256(str(size).encode()), max(size - _BLOCK_BYTES, 0)
    for start in sorted({last * block // (blocks - 1) for block in range(blocks)}):
        digest.update(read(start, min(_BLOCK_BYTES, size)))
    return digest.hexdigest()


def each_in_parallel[Item, Result](
    read: Callable[[Item], Result], items: Iterable[Item], *, local: bool = False
) -> list[Result]:
    """`local` files keep the threads busy, so their number then follows the cores."""
    with ThreadPoolExecutor(None if local else _THREADS) as pool:
        return list(pool.map(read, items))
