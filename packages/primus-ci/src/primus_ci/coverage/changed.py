"""The lines that a git range adds or alters."""

import re
from collections import defaultdict
from pathlib import Path

from primus_ci import git
from primus_ci.coverage.readers import Files, Lines
from primus_ci.result import InputError

_HUNK = re.compile(r"@@ -\S+ \+(\d+)(?:,(\d+))? @@")


def changed_lines(root: Path, spec: str, files: Files) -> tuple[Files, list[str]]:
    """The measured lines among them, and the changed files of a measured language that no report has."""
    try:
        commits = git.endpoints(root, spec)
    except git.MissingHistoryError as error:
        raise InputError(f"--changed: {error}; fetch the history (fetch-depth: 0)") from error
    options = ("--unified=0", "--inter-hunk-context=0", "--find-renames", "--no-prefix")
    added = _added(git.run(root, *git.DIFF, *options, *commits))
    if len(commits) == 1:
        added |= {path: set(files.get(path, Lines()).measured) for path in git.untracked(root)}
    measured = {
        path: Lines(numbers.intersection(files[path].measured), numbers.intersection(files[path].covered))
        for path, numbers in sorted(added.items())
        if path in files and not numbers.isdisjoint(files[path].measured)
    }
    suffixes = {Path(path).suffix for path in files}
    return measured, sorted(path for path in added if path not in files and Path(path).suffix in suffixes)


def _added(diff: str) -> dict[str, set[int]]:
    added: dict[str, set[int]] = defaultdict(set)
    path, in_header = "", False
    for line in diff.split("\n"):
        if line.startswith("diff --git "):
            in_header = True
        elif in_header and line.startswith("+++ "):  # in a hunk, this would be an added line
            path = git.unquote(line[4:].removesuffix("\t"))
        elif hunk := _HUNK.match(line):
            in_header = False
            first = int(hunk[1])
            if numbers := range(first, first + int(hunk[2] or 1)):
                added[path].update(numbers)
    return dict(added)


def spans(numbers: set[int]) -> str:
    """3-5, 9"""
    starts = sorted(number for number in numbers if number - 1 not in numbers)
    ends = sorted(number for number in numbers if number + 1 not in numbers)
    return ", ".join(f"{a}-{b}" if a != b else str(a) for a, b in zip(starts, ends, strict=True))
