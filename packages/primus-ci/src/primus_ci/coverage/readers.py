"""Reads coverage.py JSON, Cobertura and LCOV, told apart by content. Totals come from the lines listed."""

import itertools
import json
import re
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from primus_ci import inputs, xmlstream
from primus_ci.checkout import normalise
from primus_ci.result import InputError


@dataclass
class Lines:
    """Line numbers, packed: a set would take fifteen times the memory. Files may share an array."""

    measured: Collection[int] = ()
    covered: Collection[int] = ()

    def merge(self, other: "Lines") -> None:
        self.measured = _union(self.measured, other.measured)
        self.covered = _union(self.covered, other.covered)


def _union(old: Collection[int], new: Collection[int]) -> Collection[int]:
    try:
        return new if isinstance(new, array) and not old else array("i", {*old, *new})
    except OverflowError:
        raise InputError(f"{max(new, key=abs)} is too large for a line number") from None


class _Record:
    """The lines of one file or class, while they are read."""

    def __init__(self) -> None:
        self.measured: set[int] = set()
        self.covered: set[int] = set()

    def add(self, number: str, hits: str) -> None:
        self.measured.add(int(number))
        if float(hits) > 0:
            self.covered.add(int(number))

    def lines(self) -> Lines:
        return Lines(self.measured, self.covered)


Files = dict[str, Lines]


@dataclass
class CoverageReport:
    files: Files = field(default_factory=lambda: defaultdict(Lines))
    sources: list[str] = field(default_factory=list)  # folders that the paths may be relative to
    notes: list[str] = field(default_factory=list)


def read(file: str) -> CoverageReport:
    try:
        rest = inputs.read_pieces(file)
        text = next(rest)
        pieces = itertools.chain([text], rest)
        if text.startswith("{"):
            report = _coverage_py("".join(pieces))
        elif text.startswith("<"):
            xmlstream.parse(pieces, cobertura := _Cobertura())
            report = cobertura.report
            if cobertura.declared > cobertura.listed:
                report.notes.append(
                    f"{file} declares {cobertura.declared} lines but lists {cobertura.listed}."
                )
        elif text.startswith("SQLite format"):
            raise InputError("this is coverage.py's data file; make a report of it with `coverage json`")
        elif re.search(r"(^|[\r\n])[ \t]*SF:", text):
            report = _lcov(_split_lines(pieces))
        else:
            raise InputError("this is not coverage.py JSON, Cobertura XML or LCOV")
        if not any(lines.measured for lines in report.files.values()):
            raise InputError("the report measures no lines")
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
    return report


def _coverage_py(text: str) -> CoverageReport:
    try:
        files = json.loads(text).get("files")
    except (ValueError, RecursionError) as error:
        raise InputError(f"the JSON is broken or cut short: {error}") from error
    if not isinstance(files, dict):
        raise InputError("this is not coverage.py JSON: it has no 'files' object")
    report = CoverageReport()
    for path, entry in files.items():
        try:
            report.files[normalise(path)].merge(_coverage_py_lines(entry))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{path} lacks lists of line numbers in executed_lines and missing_lines"
            ) from error
    return report


def _coverage_py_lines(entry: Any) -> Lines:
    executed = sorted(set(map(int, entry["executed_lines"])) - set(entry.get("excluded_lines") or ()))
    # Older versions list docstrings as executed without counting them, and don't say which lines those are.
    # They come first in a module, so dropping from the top keeps the report's own total.
    counted = (entry.get("summary") or {}).get("covered_lines", len(executed))
    covered = set(executed[max(0, len(executed) - int(counted)) :])
    return Lines(covered | set(map(int, entry["missing_lines"])), covered)


class _Cobertura:
    def __init__(self) -> None:
        self.report = CoverageReport()
        self._tags: list[str] = []
        self.declared = self.listed = 0
        self._file = ""
        self._of_class, self._of_methods = _Record(), _Record()

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        tag = xmlstream.local(tag)
        if not self._tags and tag != "coverage":
            raise InputError(f"this is not a Cobertura report: its root is <{tag}>")
        if tag == "project":
            raise InputError("this is a Clover report; ask the tool for Cobertura or LCOV")
        self._tags.append(tag)
        try:
            if tag == "coverage" and attributes.get("lines-valid", "").isdecimal():
                self.declared = int(attributes["lines-valid"])
            elif tag == "class":
                self._file = normalise(attributes["filename"])
                self._of_class, self._of_methods = _Record(), _Record()
            elif tag == "line":
                lines = self._of_methods if "method" in self._tags else self._of_class
                lines.add(attributes["number"], attributes["hits"])
        except (KeyError, ValueError) as error:
            needs = "a filename" if tag == "class" else "numbers in 'number' and 'hits'"
            raise InputError(f"a <{tag}> needs {needs}, and one has {attributes}") from error

    def end(self, tag: str) -> None:
        if self._tags.pop() == "class":
            # Istanbul lists each method's first line, which is no statement, so the class's own list wins.
            lines = self._of_class if self._of_class.measured else self._of_methods
            self.report.files[self._file].merge(lines.lines())
            self.listed += len(lines.measured)

    def text(self, data: str) -> None:
        if self._tags[-1] == "source" and data.strip():
            self.report.sources.append(normalise(data))


def _split_lines(pieces: Iterable[str]) -> Iterator[str]:
    last = ""
    for piece in filter(None, pieces):
        *whole, last = (last + piece).splitlines(keepends=True)
        yield from whole
    yield last


def _lcov(text: Iterable[str]) -> CoverageReport:
    report = CoverageReport()
    file, lines = "", None
    for number, line in enumerate(text, 1):
        key, _, value = line.strip().partition(":")
        if key == "SF":
            if lines is not None:
                raise InputError(f"line {number}: a record starts before the last has ended")
            file, lines = normalise(value), _Record()
        elif key == "end_of_record" and lines is not None:
            report.files[file].merge(lines.lines())
            lines = None
        elif key == "DA":
            if lines is None:
                raise InputError(f"line {number}: DA stands outside a record")
            try:
                place, hits, *_ = value.split(",")
                lines.add(place, hits)
            except ValueError as error:
                raise InputError(
                    f"line {number}: expected DA:<line>,<hits>, got {line.rstrip()[:40]!r}"
                ) from error
    if lines is not None:
        raise InputError("the report is cut short: its last record has no end_of_record")
    return report
