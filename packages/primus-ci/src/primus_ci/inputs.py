"""The one place where a named file becomes text, whatever its compression and encoding."""

import codecs
import glob
import importlib
import io
import re
import sys
from collections.abc import Iterable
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
    """Errors leave out the name, which the caller shows."""
    try:
        with nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb") as stream:
            data = _read(stream)
    except FileNotFoundError as error:
        raise InputError("no file matches" if "*" in name else "no such file") from error
    except IsADirectoryError as error:
        raise InputError("this is a folder; name the files in it, or give a glob") from error
    except OSError as error:
        raise InputError(error.strerror or str(error)) from error
    if text := decode(_unpack(data)).strip():
        return text
    raise InputError("the file is empty")


def decode(data: bytes) -> str:
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), None)
    if encoding is None and (unmarked := re.match(rb"(?:[^\0]\0){4}|(\0[^\0]){4}", data)):
        encoding = "utf-16-be" if unmarked[1] else "utf-16-le"
    if encoding is None and (declared := _DECLARED.match(data)):
        # A declaration that reads as ASCII cannot be UTF-16 or -32, though .NET writes just that.
        encoding = re.sub(r"(?i)utf-?(16|32).*", "utf-8", declared[1].decode())
    try:
        # Captured test output often holds stray bytes. They show as U+FFFD and change no count.
        return data.decode(encoding or "utf-8", errors="replace").lstrip("\ufeff")
    except LookupError as error:
        raise InputError(f"unknown encoding {encoding!r}") from error


def _unpack(data: bytes) -> bytes:
    module = next((name for magic, name in _COMPRESSED.items() if data.startswith(magic)), None)
    if module is None and not data.startswith(b"PK\x03\x04"):
        return data
    try:
        with (
            importlib.import_module(module).open(io.BytesIO(data)) if module else _only_member(data) as stream
        ):
            return _read(stream)
    except Exception as error:  # each format has exception types of its own
        raise InputError(f"cannot unpack the file: {error}") from error


def _only_member(data: bytes) -> IO[bytes]:
    import zipfile

    archive = zipfile.ZipFile(io.BytesIO(data))
    names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
    if len(names) != 1:
        raise InputError(f"the zip holds {len(names)} files; unpack it and name the reports")
    return archive.open(names[0])


def _read(stream: IO[bytes]) -> bytes:
    pieces: list[bytes] = []
    while piece := stream.read(2**20):
        if len(pieces) == MAX_MEBIBYTES:
            raise InputError(f"it holds more than {MAX_MEBIBYTES} MiB; split the report")
        pieces.append(piece)
    return b"".join(pieces)
