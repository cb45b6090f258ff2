"""The one place where a named file becomes text, whatever its compression and encoding."""

import codecs
import glob
import importlib
import itertools
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import IO

from primus_ci.result import InputError

MAX_MEBIBYTES = 1024

_COMPRESSED = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\x00": "lzma"}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # starts with UTF-16's mark, so it comes first
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_DECLARED = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""")


def expand(names: Iterable[str]) -> list[str]:
    """Expand globs and drop repeats. A glob that matches nothing stays, to be reported as missing."""
    found: dict[Path, str] = {}
    for name in names:
        matches = [] if Path(name).exists() else sorted(glob.glob(name, recursive=True))  # noqa: PTH207
        for match in matches or [name]:
            found.setdefault(Path(match).resolve(), match)
    return list(found.values())


def read_text(name: str) -> str:
    return "".join(read_pieces(name)).rstrip()


def read_pieces(name: str) -> Iterator[str]:
    """The text from its first word on, a mebibyte at a time. Errors leave out the name, which the caller shows."""
    blocks = _blocks(name)
    first = next(blocks, b"")
    decoder = _decoder(first)
    pieces = (decoder.decode(block, final=not block) for block in itertools.chain([first], blocks, [b""]))
    if not (start := next(filter(None, (piece.lstrip("\ufeff").lstrip() for piece in pieces)), "")):
        raise InputError("the file is empty")
    yield start
    yield from pieces


def decode(data: bytes) -> str:
    return _decoder(data).decode(data, final=True).lstrip("\ufeff")


def _decoder(data: bytes) -> codecs.IncrementalDecoder:
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), None)
    if encoding is None and (unmarked := re.match(rb"(?:[^\0]\0){4}|(\0[^\0]){4}", data)):
        encoding = "utf-16-be" if unmarked[1] else "utf-16-le"
    if encoding is None and (declared := _DECLARED.match(data)):
        # A declaration that reads as ASCII cannot be UTF-16 or -32, though .NET writes just that.
        encoding = re.sub(r"(?i)utf-?(16|32).*", "utf-8", declared[1].decode())
    try:
        # Captured test output often holds stray bytes. They show as U+FFFD and change no count.
        b" ".decode(encoding or "utf-8", errors="replace")  # refuses a codec that is not for text
        return codecs.getincrementaldecoder(encoding or "utf-8")(errors="replace")
    except LookupError as error:
        raise InputError(f"unknown encoding {encoding!r}") from error


def _blocks(name: str) -> Iterator[bytes]:
    try:
        with nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb") as stream:
            if stream.seekable() and not stream.tell():
                yield from _unpacked(stream)
                return
            with tempfile.TemporaryFile() as copy:  # of a pipe, since a zip is read from its end
                copy.writelines(_read(stream))
                yield from _unpacked(copy)
    except FileNotFoundError as error:
        raise InputError("no file matches" if "*" in name else "no such file") from error
    except IsADirectoryError as error:
        raise InputError("this is a folder; name the files in it, or give a glob") from error
    except OSError as error:
        raise InputError(error.strerror or str(error)) from error


def _unpacked(stream: IO[bytes]) -> Iterator[bytes]:
    stream.seek(0)
    head = stream.read(8)
    stream.seek(0)
    module = next((name for magic, name in _COMPRESSED.items() if head.startswith(magic)), None)
    if module is None and not head.startswith(b"PK\x03\x04"):
        yield from _read(stream)
        return
    try:
        with importlib.import_module(module).open(stream) if module else _only_member(stream) as inner:
            yield from _read(inner)
    except Exception as error:  # each format has exception types of its own
        raise InputError(f"cannot unpack the file: {error}") from error


def _only_member(stream: IO[bytes]) -> IO[bytes]:
    import zipfile

    archive = zipfile.ZipFile(stream)
    names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
    if len(names) != 1:
        raise InputError(f"the zip holds {len(names)} files; unpack it and name the reports")
    return archive.open(names[0])


def _read(stream: IO[bytes]) -> Iterator[bytes]:
    for count, block in enumerate(iter(lambda: stream.read(2**20), b"")):
        if count == MAX_MEBIBYTES:
            raise InputError(f"it holds more than {MAX_MEBIBYTES} MiB; split the report")
        yield block
