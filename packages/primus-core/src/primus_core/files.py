"""Reading text as people save it, and writing files that a crash cannot tear."""

import io
import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from primus_core.errors import ConfigError

SCHEMES = ("s3", "gs", "hf")
_URL = re.compile(r"[A-Za-z][\w+.-]*://")
_URL_AS_PATH = re.compile(f"^({'|'.join(SCHEMES)}):/(?!/)")  # pathlib drops the second slash


class LocalCopy(Path):
    """Of a remote file. Messages name the original."""

    url: str | None = None


def is_url(location: str) -> bool:
    return bool(_URL.match(location))


def decompress(raw: IO[bytes]) -> Any:
    """The bytes of a plain, gzip, bzip2, xz or zstd file."""
    from xopen import xopen

    return xopen(raw, "rb", threads=0)


def decode_stream(raw: IO[bytes], newline: str | None = None) -> io.TextIOWrapper:
    """The text of a file, whatever its compression, byte-order mark and line ends.

    Bytes that are not UTF-8 become lone surrogates, so that `check_decoded` can name their line.
    """
    stream = decompress(raw)
    encoding = json.detect_encoding(stream.peek(4)[:4])
    return io.TextIOWrapper(stream, encoding, "surrogateescape", newline)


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


@contextmanager
def reading(path: Path) -> Iterator[io.BufferedReader]:
    """An open file. A failure to read, decompress or decode it becomes a message."""
    try:
        with path.open("rb") as raw:
            yield raw
    except Exception as error:
        # The decompressors' errors have no common base, and which ones are in use depends on the platform.
        of_codec = type(error).__name__ in ("error", "IsalError", "LZMAError", "ZstdError")
        if not (of_codec or isinstance(error, OSError | EOFError | UnicodeError)):
            raise
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"{shown(path)}: cannot read this file: {cause}") from error


def read_text(path: Path, limit: int = -1) -> str:
    """A small file's text, up to `limit` characters."""
    with reading(path) as raw:
        text = decode_stream(raw).read(limit)
    check_decoded(text, path)
    return text


def shown(path: Path | str) -> str:
    """A path as the user would type it: relative when it lies below the working folder."""
    if isinstance(path, LocalCopy) and path.url:
        return path.url
    text, here = (
        str(Path(path)),
        str(Path.cwd()),
    )  # as text, because this runs for each of thousands of shards
    return "." if text == here else _URL_AS_PATH.sub(r"\1://", text.removeprefix(here.rstrip("/") + "/"))


def cache_root() -> Path:
    if named := os.environ.get("PRIMUS_CACHE"):
        return Path(named).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "primus"


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write `path` whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Containers that share a folder can share a process id too, and `tempfile` would ignore the umask.
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_whole(path: Path, text: str) -> None:
    with replacing(path) as stream:
        stream.write(text.encode())
