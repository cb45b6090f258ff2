"""The file and line of a failure."""

import functools
import re
from collections.abc import Iterator

from primus_ci.checkout import Checkout, is_absolute, normalise
from primus_ci.junit.reader import Case
from primus_ci.markdown import shorten

_FRAME = re.compile(
    r"""File\ "(?P<quoted>[^"\n]{1,400})",\ line\ (?P<number>\d{1,9})
      | (?<![^\s(\[])(?P<path>(?:[A-Za-z]:)?[^\s:()\[\]"']{1,400}\.[A-Za-z]\w{0,9})
        :(?:line\ )?(?P<line>\d{1,9})""",
    re.VERBOSE,
)
_FOREIGN = re.compile(r"(^|/)(site-packages|dist-packages|node_modules|\.venv|\.\.)/")


class Locator:
    def __init__(self) -> None:
        self._find = functools.cache(Checkout().find)

    def __call__(self, case: Case) -> tuple[str | None, int | None]:
        """The failing line in the test's own file; else the test's start; else a frame in this project."""
        own = (self._find(case.file) or normalise(case.file)) if case.file else None
        frames = [(self._find(path), path, line) for path, line in _frames(case)]
        for found, path, line in frames:
            if own and (found == own or f"/{own}".endswith(f"/{path}") or path.endswith(f"/{own}")):
                return own, line
        if own:
            return own, case.line
        for found, _, line in frames:
            if found:
                return found, line
        # Without a checkout to look in, a relative path is the likeliest to be the project's.
        return next(((path, line) for _, path, line in frames if not is_absolute(path)), (None, None))


def _frames(case: Case) -> Iterator[tuple[str, int]]:
    for match in _FRAME.finditer(shorten(f"{case.details}\n{case.message}", 20_000)):
        path = normalise(match["quoted"] or match["path"])
        if not _FOREIGN.search(path):
            yield path, int(match["number"] or match["line"])
