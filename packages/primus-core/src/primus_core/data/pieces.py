"""The documents of a corpus, a bounded piece at a time."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from primus_core.data.conversations import FORMS
from primus_core.data.records import Advance, Record, format_of, open_text, read_records, text_in, tracked
from primus_core.errors import suggest
from primus_core.files import check_decoded

_PIECE = 2**16
# Where a tokenizer would split anyway, best first: before a line's first word, or before a word's space.
_SEAMS = (re.compile(r"(?s).*\S\n(?=\S)"), re.compile(r"(?s).*\S(?= \S)"))


class Piece(NamedTuple):
    text: str
    first: bool
    last: bool
    """Whether the piece ends its document."""


def read_pieces(path: Path, field: str, advance: Advance) -> Iterator[Piece]:
    """A text file is one document, and so is each record."""
    if format_of(path) == "text":
        yield from tracked(path, advance, lambda raw: _whole_text(path, raw))
        return
    for record in read_records(path, advance, [(field,)], only=field):
        yield from _split(iter([_text(record, field)]))


def _whole_text(path: Path, raw: IO[bytes]) -> Iterator[Piece]:
    with open_text(raw) as stream:
        yield from _split(_text_blocks(path, stream))


def _text(record: Record, field: str) -> str:
    if field not in record.fields:
        found = list(record.fields)
        chat = (
            " For conversations, set train.task to sft." if any({*form} <= {*found} for form in FORMS) else ""
        )
        raise record.error(
            f"no field {field!r} (found: {', '.join(found[:10]) or 'none'}).{suggest(field, found)} "
            f"data.text_field names the field to read.{chat}"
        )
    return text_in(record, field, record.fields[field])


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
