"""Path patterns: `*` and `?` stay within a name, `**` crosses folders, and a folder matches all it holds."""

import fnmatch
import functools
import re

_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


@functools.cache
def _compile(pattern: str) -> re.Pattern[str]:
    parts = re.split(r"(\*\*/|\*\*|\*|\?|\[[^\]\\/]+\])", pattern.removeprefix("./").strip("/"))
    body = "".join(
        _WILDCARDS.get(part) or (_one_of(part) if i % 2 else re.escape(part)) for i, part in enumerate(parts)
    )
    return re.compile(f"({body})(?:/.*)?", re.DOTALL)


def _one_of(chars: str) -> str:
    # `glob.translate` would do for the whole pattern, but it needs Python 3.13. The end anchor is cut off.
    return "(?!/)" + fnmatch.translate(chars)[:-2]


def match(pattern: str, path: str) -> str | None:
    """The file or folder that the pattern names, if `path` is it or lies in it."""
    if pattern in (".", "./"):
        return "."
    found = _compile(pattern).fullmatch(path)
    return found[1] if found else None


def within(path: str, folder: str) -> bool:
    return folder == "." or path == folder or path.startswith(folder + "/")
