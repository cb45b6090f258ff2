"""Telling files apart by their content."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

from primus_core.files import cache_root, reading, write_whole

_REMEMBERED_BYTES = 2**24
_BLOCKS, _BLOCK_BYTES = 32, 2**15


def digest_of(values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def file_digest(path: Path, cache: Path | None = None) -> str:
    """That of a large file is remembered in `cache` until the file is touched."""
    with reading(path) as stream:
        stat = os.fstat(stream.fileno())
        stamp = f"{path.resolve()} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        name = hashlib.sha256(stamp.encode(errors="surrogateescape")).hexdigest()
        memo = (cache or cache_root()) / "digests" / name
        if memo.exists() and memo.stat().st_size == 64:
            return memo.read_text()
        digest: str = hashlib.file_digest(cast(Any, stream), "sha256").hexdigest()
    if stat.st_size > _REMEMBERED_BYTES:
        write_whole(memo, digest)
    return digest


def sampled_digest(path: Path) -> str:
    """Of the file's size and at most a mebibyte of it, in evenly spaced blocks from its start to its end."""
    with reading(path) as stream:
        size = os.fstat(stream.fileno()).st_size
        digest, last = hashlib.sha256(str(size).encode()), max(size - _BLOCK_BYTES, 0)
        for start in sorted({last * block // (_BLOCKS - 1) for block in range(_BLOCKS)}):
            digest.update(os.pread(stream.fileno(), _BLOCK_BYTES, start))
    return digest.hexdigest()


def each_in_parallel[Item, Result](read: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(read, items))
