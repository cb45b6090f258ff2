"""Markdown and CSV in which users' text stays text."""

import csv
import io
import re
from collections.abc import Sequence


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]], *, right: Sequence[int] = ()) -> str:
    def line(cells: Sequence[str]) -> str:
        escaped = (re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(cell.split())) for cell in cells)
        return f"| {' | '.join(escaped)} |"

    rule = line(["---:" if column in right else "---" for column in range(len(header))])
    return "\n".join([line(header), rule, *map(line, rows)])


def csv_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    def cell(value: object) -> object:
        # A spreadsheet would run such text as a formula.
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]", value) else value

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([map(cell, row) for row in (header, *rows)])
    return text.getvalue().removesuffix("\n")
