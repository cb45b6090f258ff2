"""The checksums of a checkpoint's files."""

import mmap
from collections.abc import Iterable, Mapping
from pathlib import Path

from primus_core.digests import each_in_parallel

type Checksums = dict[str, str]
"""`SIZE:XXH3` for each file, by its path inside the checkpoint."""

_WINDOW_BYTES = 2**26


def checksums(folder: Path, pattern: str = "**/*", known: Mapping[str, str] | None = None) -> Checksums:
    """Of the files that match. Those in `known` are not read."""
    known = known or {}
    names = {str(path.relative_to(folder)) for path in folder.glob(pattern) if path.is_file()}
    unread = sorted(names - known.keys())
    found = each_in_parallel(_checksum, (folder / name for name in unread))
    return dict(sorted([*known.items(), *zip(unread, found, strict=True)]))


def find_damage(folder: Path, expected: Checksums, read: Iterable[str]) -> tuple[Path, str] | None:
    """The first file that is not as it was written, and how. Of those not in `read`, only sizes are checked."""
    for name, checksum in expected.items():
        path, size = folder / name, int(checksum.partition(":")[0])
        if not path.is_file():
            return path, "is missing"
        if path.stat().st_size != size:
            return path, f"has {path.stat().st_size:,} bytes, and {size:,} were written"
    names = list(read)
    for name, found in zip(
        names, each_in_parallel(_checksum, (folder / each for each in names)), strict=True
    ):
        if found != expected[name]:
            return folder / name, "has changed since it was written"
    return None


def _checksum(path: Path) -> str:
    from xxhash import xxh3_64

    digest, size = xxh3_64(), path.stat().st_size
    with path.open("rb") as stream:
        # Mapped, which saves a copy out of the page cache, and a window at a time, which bounds the memory.
        for start in range(0, size, _WINDOW_BYTES):
            length, flags = min(_WINDOW_BYTES, size - start), mmap.MAP_SHARED | mmap.MAP_POPULATE
            with mmap.mmap(stream.fileno(), length, flags, mmap.PROT_READ, offset=start) as window:
                digest.update(window)
    return f"{size}:{digest.hexdigest()}"
