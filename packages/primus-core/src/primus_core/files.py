"""Reading text as people save it, and writing files that a crash cannot tear."""

import codecs
import gzip
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from primus_core.errors import ConfigError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode_stream(raw: IO[bytes]) -> io.TextIOWrapper:
    """Text from a seekable stream, whatever its gzip wrapping, byte-order mark and line ends.

    Bytes that are not UTF-8 become lone surrogates, so that `check_decoded` can name their line.
    """
    zipped = raw.read(2) == b"\x1f\x8b"
    raw.seek(0)
    stream = cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if zipped else raw
    head = stream.read(4)
    stream.seek(0)
    encoding = next((name for mark, name in _MARKS if head.startswith(mark)), "utf-8-sig")
    return io.TextIOWrapper(stream, encoding=encoding, errors="surrogateescape")


def check_decoded(text: str, path: Path, first_line: int = 1) -> None:
    """Refuse text in which `decode_stream` met bytes of another encoding."""
    bad = text.find("\0")
    if bad < 0 and not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            bad = error.start
    if bad >= 0:
        line = first_line + text.count("\n", 0, bad)
        raise ConfigError(f"{shown(path)}:{line}: this is not UTF-8 text. Save the file as UTF-8.")


def shown(path: Path | str) -> str:
    """A path as the user would type it: relative when it lies below the working folder."""
    path = Path(path)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def cache_root() -> Path:
    if named := os.environ.get("PRIMUS_CACHE"):
        return Path(named).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "primus"


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write `path` whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_whole(path: Path, text: str) -> None:
    with replacing(path) as stream:
        stream.write(text.encode())
