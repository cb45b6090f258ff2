"""The objects in JSONL, JSON and CSV text, each with its line. No more than one is held at a time."""

import csv
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from primus_core.errors import ConfigError
from primus_core.files import check_decoded, shown

type Objects = Iterator[tuple[int, dict[str, Any]]]

MAX_RECORD = 256 * 2**20  # characters
_TITLE_LINES = 20
_BLOCK = 2**16
# Files that were joined with `cat` keep their byte-order marks.
_BLANK = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder()


def _refuse(path: Path, line: int, problem: str) -> ConfigError:
    return ConfigError(f"{shown(path)}:{line}: {problem}")


def _too_long(path: Path, line: int) -> ConfigError:
    return _refuse(path, line, f"this record is longer than {MAX_RECORD:,} characters")


def _lines(path: Path, stream: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD + 1), ""), 1):
        if len(line) > MAX_RECORD:
            raise _too_long(path, number)
        check_decoded(line, path, number)
        yield line.removeprefix("\ufeff")


def json_lines(path: Path, stream: IO[str]) -> Objects:
    for number, line in enumerate(_lines(path, stream), 1):
        if not line or line.isspace():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
            raise _refuse(path, number, f"expected one JSON object on each line ({cause})") from None
        except (RecursionError, ValueError) as error:
            raise _refuse(path, number, f"this record cannot be read: {error}") from None
        if not isinstance(record, dict):
            raise _refuse(path, number, "expected one object on each line. A file of one list ends in .json.")
        yield number, record


def json_values(path: Path, stream: IO[str]) -> Objects:
    """A list of objects, or objects one after another."""
    text = _JsonText(path, stream)
    if text.take("["):
        more = not text.take("]")
        while more:
            yield text.record()
            if not (more := text.take(",")) and not text.take("]"):
                raise _refuse(path, text.line, "expected a comma or the end of the list")
        if text.peek():
            raise _refuse(path, text.line, "expected nothing after the end of the list")
    while text.peek():
        yield text.record()


class _JsonText:
    """A window on a stream, which grows until it holds the next value."""

    def __init__(self, path: Path, stream: IO[str]) -> None:
        self._path, self._stream, self._text, self._at = path, stream, "", 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is not blank, or nothing at the end."""
        while True:
            blank = _BLANK.match(self._text, self._at)
            self._move(blank.end() if blank else self._at)
            if self._at < len(self._text) or not self._grow():
                return self._text[self._at : self._at + 1]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def record(self) -> tuple[int, dict[str, Any]]:
        if self.peek() != "{":
            raise _refuse(self._path, self.line, "expected a JSON object")
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if cut and self._grow():
                    continue
                self._move(error.pos)
                cause = error.msg.removesuffix(" at")
                raise _refuse(self._path, self.line, f"this is not valid JSON ({cause})") from None
            except (RecursionError, ValueError) as error:
                raise _refuse(self._path, self.line, f"this record cannot be read: {error}") from None
            line = self.line
            self._move(end)
            return line, value

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _grow(self) -> bool:
        held = len(self._text) - self._at
        if held >= MAX_RECORD:
            raise _too_long(self._path, self.line)
        # Doubling keeps the repeated attempts at one value linear in its length.
        if more := self._stream.read(min(max(held, _BLOCK), MAX_RECORD - held)):
            check_decoded(more, self._path, self.line + self._text.count("\n", self._at))
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def csv_rows(path: Path, stream: IO[str], forms: Sequence[Sequence[str]]) -> Objects:
    csv.field_size_limit(MAX_RECORD)
    lines = _lines(path, stream)
    above, delimiter, spaced, header = _find_header(path, lines, forms)
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise _refuse(path, above, f"the column {twice[0]!r} appears twice")
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True), above + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                if len(cells) < len(header) or any(cells[len(header) :]):
                    raise _refuse(
                        path,
                        line,
                        f"this row has {len(cells)} cell(s), and the header {len(header)}. "
                        f"Text that holds {delimiter!r} or a line break needs double quotes around it.",
                    )
                yield line, dict(zip(header, cells, strict=False))
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise _refuse(path, line, f"the quotes in this row do not pair up ({error})") from None


def _find_header(
    path: Path, lines: Iterator[str], forms: Sequence[Sequence[str]]
) -> tuple[int, str, bool, list[str]]:
    """Its line, its delimiter, whether a space follows that, and its names in whatever letter case."""
    known = {name.lower(): name for form in forms for name in form}
    for number, line in enumerate(itertools.islice(lines, _TITLE_LINES), 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            names = [known.get(name, name) for name in (cell.strip().lower() for cell in cells)]
            if any(set(form) <= set(names) for form in forms):
                while not names[-1]:
                    names.pop()
                return number, delimiter, delimiter + " " in line, names
    wanted = "; ".join(" and ".join(form) for form in forms)
    raise _refuse(path, 1, f"none of the first {_TITLE_LINES} lines is a header with these columns: {wanted}")
