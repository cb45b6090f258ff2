"""The checksums of a checkpoint's files."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from primus_core.digests import each_in_parallel

type Checksums = dict[str, str]
"""`SIZE:XXH3` for each file, by its path inside the checkpoint."""


def checksums(folder: Path, pattern: str = "**/*", known: Mapping[str, str] | None = None) -> Checksums:
    """Of the files that match. Those in `known` are not read."""
    known = known or {}
    names = {str(path.relative_to(folder)) for path in folder.glob(pattern) if path.is_file()}
    unread = sorted(names - known.keys())
    found = each_in_parallel(_checksum, (folder / name for name in unread))
    return dict(sorted([*known.items(), *zip(unread, found, strict=True)]))


def size_in(checksum: str) -> int:
    return int(checksum.partition(":")[0])


def find_damage(folder: Path, expected: Checksums, *, content: bool) -> tuple[Path, str] | None:
    """The first file that is not as it was written, and how. Without `content`, only sizes are checked."""
    paths = {folder / name: checksum for name, checksum in expected.items()}
    for path, checksum in paths.items():
        if not path.is_file():
            return path, "is missing"
        if (size := path.stat().st_size) != size_in(checksum):
            return path, f"has {size:,} bytes, and {size_in(checksum):,} were written"
    found = zip(paths, each_in_parallel(_checksum, paths), strict=True) if content else ()
    return next(
        ((path, "has changed since it was written") for path, now in found if now != paths[path]), None
    )


def _checksum(path: Path) -> str:
    from xxhash import xxh3_64

    with path.open("rb", buffering=0) as stream:
        digest = hashlib.file_digest(stream, xxh3_64)
        return f"{stream.tell()}:{digest.hexdigest()}"
