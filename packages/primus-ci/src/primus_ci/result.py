"""What a command hands back: a result to show, or a mistake to report."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any


class InputError(Exception):
    """A mistake in the arguments, the configuration or an input. Exits 2 without a traceback."""


@dataclass
class Result:
    markdown: str
    data: dict[str, Any]
    outputs: dict[str, str] = field(default_factory=dict)  # for GITHUB_OUTPUT
    annotations: list[str] = field(default_factory=list)  # workflow commands
    failed_checks: list[str] = field(default_factory=list)  # exit 1
    bad_inputs: list[str] = field(default_factory=list)  # exit 2, once the rest has been shown


def suggest(name: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest valid one, or else all of them."""
    known = sorted(choices)
    if close := difflib.get_close_matches(name, known, n=1):
        return f"did you mean {close[0]!r}?"
    more = ", ..." if len(known) > 12 else ""
    return f"expected one of: {', '.join(known[:12])}{more}" if known else "there are none"
