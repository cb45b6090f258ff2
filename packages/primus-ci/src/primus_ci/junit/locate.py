"""The file and line of a failure."""

import functools
import re
from collections.abc import Iterator

from primus_ci.checkout import Checkout, is_absolute, normalise
from primus_ci.junit.report import Case
from primus_ci.markdown import shorten

# Both start with a literal, which a search skips to. Matching the path first is much slower.
_PYTHON_FRAME = re.compile(r'File "([^"\n]{1,400})", line (\d{1,9})')
_LINE = re.compile(r":(?:line )?(\d{1,9})")
_PATH = re.compile(r"""(?<![^(\[])(?:[A-Za-z]:)?[^:()\[\]"']+\.[A-Za-z]\w{0,9}$""")
_FOREIGN = re.compile(r"(^|/)(site-packages|dist-packages|node_modules|\.venv|\.\.)/")


class Locator:
    def __init__(self) -> None:
        self._find = functools.cache(Checkout().find)

    def __call__(self, case: Case) -> tuple[str | None, int | None]:
        """The failing line in the test's own file; else the test's start; else a frame in this project."""
        if case.file:
            own = self._find(case.file) or normalise(case.file)
            for path, line in _frames(case):
                if self._find(path) == own or f"/{own}".endswith(f"/{path}") or path.endswith(f"/{own}"):
                    return own, line
            return own, case.line
        guess: tuple[str | None, int | None] = None, None
        for path, line in _frames(case):
            if found := self._find(path):
                return found, line
            # Without a checkout to look in, a relative path is the likeliest to be the project's.
            if guess[0] is None and not is_absolute(path):
                guess = path, line
        return guess


def _frames(case: Case) -> Iterator[tuple[str, int]]:
    text = shorten(
        case.details if case.message in case.details else f"{case.details}\n{case.message}", 20_000
    )
    for written, line in _PYTHON_FRAME.findall(text):
        if not _FOREIGN.search(path := normalise(written)):
            yield path, int(line)
    for match in _LINE.finditer(text):
        words = text[max(0, match.start() - 400) : match.start()].rsplit(maxsplit=1)
        if words and (path := _path_ending(words[-1])):
            yield path, int(match[1])


@functools.lru_cache(maxsize=4096)
def _path_ending(word: str) -> str:
    match = _PATH.search(word)
    path = normalise(match[0]) if match else ""
    return "" if _FOREIGN.search(path) else path
