"""Text out of .txt, .jsonl and .parquet files, a bounded piece at a time."""

import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from primus_core.errors import ConfigError, suggest
from primus_core.files import check_decoded, decode_stream, shown

MAX_RECORD = 256 * 2**20  # characters
_PIECE = 2**16
# Where a tokenizer would split anyway, best first: before a line's first word, or before a word's space.
_SEAMS = (re.compile(r"(?s).*\S\n(?=\S)"), re.compile(r"(?s).*\S(?= \S)"))


class Piece(NamedTuple):
    text: str
    first: bool
    last: bool
    """Whether the piece ends its document."""


def format_of(path: Path) -> str | None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    formats = {".txt": "text", ".md": "text", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}
    return "parquet" if path.suffix.lower() == ".parquet" else formats.get(suffix)


def read_pieces(path: Path, field: str, advance: Callable[[int], None]) -> Iterator[Piece]:
    """A text file is one document, and so is each record. `advance` is told of the bytes read."""
    with path.open("rb") as raw:
        done = 0
        try:
            for count, piece in enumerate(_pieces(path, raw, field)):
                yield piece
                if not piece.last or count % 256 == 0:
                    advance(raw.tell() - done)
                    done = raw.tell()
        except (OSError, EOFError, UnicodeError, zlib.error) as error:
            raise ConfigError(f"{shown(path)}: cannot read this file: {error}") from error
    advance(path.stat().st_size - done)


def _pieces(path: Path, raw: IO[bytes], field: str) -> Iterator[Piece]:
    kind = format_of(path)
    if kind == "parquet":
        for text in _parquet_texts(path, raw, field):
            yield from _split(iter([text]))
        return
    stream = decode_stream(raw)
    try:
        if kind == "text":
            yield from _split(_text_blocks(path, stream))
        else:
            for text in _jsonl_texts(path, stream, field):
                yield from _split(iter([text]))
    finally:
        stream.detach()  # the caller still needs the file's position


def _split(blocks: Iterator[str]) -> Iterator[Piece]:
    first, rest = True, ""
    for block in blocks:
        rest += block
        start = 0
        while len(rest) - start > 2 * _PIECE:
            seam = next(filter(None, (each.match(rest, start, start + _PIECE) for each in _SEAMS)), None)
            end = seam.end() if seam else start + _PIECE
            yield Piece(rest[start:end], first, False)
            first, start = False, end
        rest = rest[start:]
    if rest:
        yield Piece(rest, first, True)


def _text_blocks(path: Path, stream: IO[str]) -> Iterator[str]:
    line = 1
    while block := stream.read(_PIECE):
        check_decoded(block, path, line)
        line += block.count("\n")
        yield block


def _jsonl_texts(path: Path, stream: IO[str], field: str) -> Iterator[str]:
    def refuse(problem: str) -> ConfigError:
        return ConfigError(f"{shown(path)}:{number}: {problem}")

    for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD + 1), ""), 1):
        if len(line) > MAX_RECORD:
            raise refuse(f"this record is longer than {MAX_RECORD:,} characters")
        if line.isspace():
            continue
        check_decoded(line, path, number)
        try:
            # Files that were joined with `cat` keep their byte-order marks.
            record = json.loads(line.removeprefix("\ufeff"))
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
            raise refuse(f"expected one JSON object on each line ({cause})") from None
        except (RecursionError, ValueError) as error:
            raise refuse(f"this record cannot be read: {error}") from None
        if not isinstance(record, dict):
            raise refuse(f'expected one object on each line, such as {{"{field}": "..."}}')
        if field not in record:
            raise refuse(_no_field(field, list(record)))
        if problem := _not_text(field, record[field]):
            raise refuse(problem)
        yield record[field]


def _parquet_texts(path: Path, raw: IO[bytes], field: str) -> Iterator[str]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
        if field not in table.schema_arrow.names:
            raise ConfigError(f"{shown(path)}: {_no_field(field, table.schema_arrow.names)}")
        batches = table.iter_batches(256, columns=[field], use_threads=False)
        for row, text in enumerate((text for batch in batches for text in batch.column(0).to_pylist()), 1):
            if problem := _not_text(field, text):
                raise ConfigError(f"{shown(path)}: row {row}: {problem}")
            yield text
    except pyarrow.ArrowException as error:
        raise ConfigError(f"{shown(path)}: cannot read this Parquet file: {error}") from error


def _no_field(field: str, found: list[str]) -> str:
    names = ", ".join(found[:10]) or "none"
    return f"no field {field!r} (found: {names}).{suggest(field, found)} data.text_field names the field to read."


def _not_text(field: str, value: Any) -> str | None:
    if not isinstance(value, str):
        return f"{field!r} should be text, and is {'null' if value is None else repr(value)[:40]}"
    try:
        value.isascii() or value.encode()
    except UnicodeEncodeError as error:
        return f"{field!r} holds half of a surrogate pair ({value[error.start]!a}), which is not a character"
    return None
