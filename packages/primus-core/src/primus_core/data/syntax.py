"""The objects in JSONL and JSON text, each with its line. No more than one is held at a time.

pyarrow's reader would give all objects one schema, and takes no list.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from primus_core.errors import ConfigError
from primus_core.files import check_decoded, shown

type Objects = Iterator[tuple[int, dict[str, Any]]]

MAX_RECORD = 256 * 2**20  # characters
_BLOCK = 2**16
# Files that were joined with `cat` keep their byte-order marks.
_BLANK = re.compile(r"[\s\ufeff]*")
_LIST = "A file of one list ends in .json."
_DECODER = json.JSONDecoder()


def refuse(path: Path, line: int, problem: str) -> ConfigError:
    return ConfigError(f"{shown(path)}:{line}: {problem}")


def _too_long(path: Path, line: int) -> ConfigError:
    return refuse(path, line, f"this record is longer than {MAX_RECORD:,} characters")


def checked_lines(path: Path, stream: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD + 1), ""), 1):
        if len(line) > MAX_RECORD:
            raise _too_long(path, number)
        check_decoded(line, path, number)
        yield line.removeprefix("\ufeff")


def json_lines(path: Path, stream: IO[str]) -> Objects:
    for number, line in enumerate(checked_lines(path, stream), 1):
        if not line or line.isspace():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
            hint = f". {_LIST}" if line.lstrip().startswith("[") else ""
            raise refuse(path, number, f"expected one JSON object on each line ({cause}){hint}") from None
        except (RecursionError, ValueError) as error:
            raise refuse(path, number, f"this record cannot be read: {error}") from None
        if not isinstance(record, dict):
            raise refuse(path, number, f"expected one object on each line. {_LIST}")
        yield number, record


def json_values(path: Path, stream: IO[str]) -> Objects:
    """A list of objects, or objects one after another."""
    text = _JsonText(path, stream)
    if text.take("["):
        more = not text.take("]")
        while more:
            yield text.record()
            if not (more := text.take(",")) and not text.take("]"):
                raise refuse(path, text.line, "expected a comma or the end of the list")
        if text.peek():
            raise refuse(path, text.line, "expected nothing after the end of the list")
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
            raise refuse(
                self._path, self.line, f"expected a JSON object, and found {self.peek() or 'the end'!r}"
            )
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if cut and self._grow():
                    continue
                self._move(error.pos)
                cause = error.msg.removesuffix(" at")
                raise refuse(self._path, self.line, f"this is not valid JSON ({cause})") from None
            except (RecursionError, ValueError) as error:
                raise refuse(self._path, self.line, f"this record cannot be read: {error}") from None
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
