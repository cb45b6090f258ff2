"""Markdown that shows foreign text as text, and reads well in a terminal too."""

import html
import re
import textwrap
from collections.abc import Iterable, Sequence

# An underscore inside a word starts no emphasis, so test names stay readable.
_SPECIAL = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")
_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_FENCE = re.compile(r"`{3,}")
_PADDED_WIDTH = 60
_CUT_NOTE = "> ⚠️ Cut to fit GitHub's limit of 1 MiB. The step's log has the whole text."


def shorten(text: str, limit: int) -> str:
    """Keep both ends: a traceback names its cause last, and a test id its parameters."""
    return text if len(text) <= limit else f"{text[: limit // 2]} … {text[-(limit // 2) :]}"


def _one_line(raw: str) -> str:
    return html.escape(shorten(" ".join(_CONTROL.sub("", raw).split()), 400), quote=False)


def text(raw: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", _one_line(raw))


def wrapped(raw: str, width: int = 60) -> str:
    """Text for a table cell, broken into lines so that it doesn't squeeze the other columns."""
    return "<br>".join(map(text, textwrap.wrap(raw, width, break_long_words=False, break_on_hyphens=False)))


def block(raw: str) -> str:
    # A zero-width space keeps the runner from obeying test output that looks like a workflow command.
    body = re.sub(r"(?m)^([^\S\n]*:)(?=:)|(#)(?=#\[)", "\\g<0>\u200b", _CONTROL.sub("", raw))
    fence = "`" * max([3, *(len(run) + 1 for run in _FENCE.findall(body))])
    return f"{fence}text\n{body}\n{fence}"


def fold(title: str, body: str) -> str:
    # The title stands in HTML, where backslashes escape nothing.
    shown = _one_line(title).replace("##[", "##&#91;")
    return f"<details><summary>{shown}</summary>\n\n{body}\n\n</details>"


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, left: Sequence[int] = (0,)) -> str:
    """Cells are Markdown already. Columns not in `left` hold figures and align right."""
    lines = [header, *rows]
    widths = [min(_PADDED_WIDTH, max(3, *map(len, column))) for column in zip(*lines, strict=True)]
    rule = ["-" * width if i in left else "-" * (width - 1) + ":" for i, width in enumerate(widths)]

    def render(cells: Sequence[str]) -> str:
        padded = (
            cell.ljust(widths[i]) if i in left else cell.rjust(widths[i]) for i, cell in enumerate(cells)
        )
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(render, [header, rule, *lines[1:]]))


def bold(cells: Iterable[str]) -> list[str]:
    return [f"**{cell}**" if cell else "" for cell in cells]


def warnings(messages: Iterable[str]) -> list[str]:
    return [f"> ⚠️ {text(message)}" for message in messages]


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    if round(seconds, 2) < 60:
        return f"{round(seconds, 3 if seconds < 0.1 else 2):g}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h {minutes}m {rest}s" if hours else f"{minutes}m {rest}s"


def cut(document: str, limit: int) -> str:
    """At most `limit` bytes, ending with a note outside any code block or fold. Empty if nothing fits."""
    if len(document.encode(errors="replace")) <= limit:
        return document
    room = limit - len(_CUT_NOTE.encode()) - len("\n\n")
    lines = document.split("\n")
    keep, fence, folds = 0, "", 0
    for number, line in enumerate(lines, 1):
        room -= len(line.encode(errors="replace")) + 1
        if room < 0:
            break
        if fence:
            fence = "" if line == fence else fence
        elif opening := _FENCE.match(line):
            fence = opening[0]
        else:
            folds += line.startswith("<details>") - (line == "</details>")
        if not fence and not folds:
            keep = number
    return "\n".join(lines[:keep]) + "\n\n" + _CUT_NOTE if keep else ""
