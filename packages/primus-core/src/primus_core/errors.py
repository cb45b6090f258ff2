"""Errors that are shown as a message, with no traceback."""

import difflib
from collections.abc import Iterable


class PrimusError(Exception):
    """Something went wrong for a reason that the message states in full."""

    exit_code = 1


class ConfigError(PrimusError):
    """The user's input is wrong: a setting, a data file or a folder."""

    exit_code = 2


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest valid name, or nothing when none is near."""
    by_lower = {each.lower(): each for each in known}
    near = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.6)
    return f" Did you mean {by_lower[near[0]]}?" if near else ""
