"""The documents of a corpus, a bounded piece at a time."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from primus_core.data.cache import Counts
from primus_core.data.conversations import FORMS
from primus_core.data.delimited import Header
from primus_core.data.pretokenized import document_tokens
from primus_core.data.records import Advance, Record, format_of, read_records, tracked
from primus_core.data.tokenizer import Tokenizer
from primus_core.errors import ConfigError, suggest
from primus_core.files import check_decoded, decode_stream, shown

_PIECE = 2**16
# Where a tokenizer would split anyway, best first: before a line's first word, or before a word's space.
_SEAMS = (re.compile(r"(?s).*\S\n(?=\S)"), re.compile(r"(?s).*\S(?= \S)"))
_ADVICE = "data.text_field names the field to read."


class Piece(NamedTuple):
    text: str
    first: bool
    last: bool
    """Whether the piece ends its document."""


class Documents:
    """A text file is one document, and so is each record."""

    def __init__(self, field: str, tokenizer: Tokenizer, vocab_size: int, counts: Counts) -> None:
        self._field, self._vocab_size, self._counts = field, vocab_size, counts
        self._start = "".join(tokenizer.special.get(token, "") for token in tokenizer.bos)
        self._end = tokenizer.special.get(tokenizer.eos, "")

    def read(self, path: Path, advance: Advance) -> Iterator[Piece | NDArray[np.int64]]:
        """Pieces of text, and the tokens of records that have no text."""
        field, counts = self._field, self._counts
        if format_of(path) == "text":
            yield from tracked(path, advance, lambda raw: self._split(_text_blocks(path, raw), shown(path)))
            return
        for record in read_records(
            path, advance, Header([(field,), ("input_ids",)], (), _ADVICE), only=field
        ):
            if field in record.fields:
                yield from self._split(iter([record.text(field)]), record.place)
            elif field != "text" or "input_ids" not in record.fields:
                raise _no_text(record, field)
            elif (tokens := document_tokens(record, self._vocab_size)).size:
                counts.kept += 1
                yield tokens
            else:
                counts.drop("empty", record.place)

    def _split(self, blocks: Iterator[str], place: str) -> Iterator[Piece]:
        """Without a start or end token that the text has already, since every document is given those."""
        first, rest = True, next(blocks, "")
        while self._start and rest.startswith(self._start):
            rest = rest.removeprefix(self._start)
        while True:
            start = 0
            while len(rest) - start > 2 * _PIECE:
                seam = next(filter(None, (each.match(rest, start, start + _PIECE) for each in _SEAMS)), None)
                end = seam.end() if seam else start + _PIECE
                yield Piece(rest[start:end], first, False)
                first, start = False, end
            block = next(blocks, "")
            rest = rest[start:] + block
            if not block:
                break
        while self._end and rest.rstrip().endswith(self._end):
            rest = rest.rstrip().removesuffix(self._end)
        if first and (not rest or rest.isspace()):
            self._counts.drop("empty", place)
        else:
            self._counts.kept += 1
            yield Piece(rest, first, True)


def _no_text(record: Record, field: str) -> ConfigError:
    found = list(record.fields)
    chat = " For conversations, set train.task to sft." if any({*form} <= {*found} for form in FORMS) else ""
    return record.error(
        f"no field {field!r} (found: {', '.join(found[:10]) or 'none'}).{suggest(field, found)} {_ADVICE}{chat}"
    )


def _text_blocks(path: Path, raw: IO[bytes]) -> Iterator[str]:
    line, stream = 1, decode_stream(raw)
    while block := stream.read(_PIECE):
        check_decoded(block, path, line)
        line += block.count("\n")
        yield block
