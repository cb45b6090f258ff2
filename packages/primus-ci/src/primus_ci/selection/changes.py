"""The paths that have changed, from a git range, standard input or the GitHub event."""

import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

from primus_ci import actions, git, inputs
from primus_ci.checkout import normalise
from primus_ci.result import InputError

_STATUS = re.compile(r"[ACDMRTUXB]\d{0,3}")  # of `git diff --name-status`
_PORCELAIN = re.compile(r"[ ACDMRTU?]{2} (.+)")  # of `git status --porcelain`


@dataclass
class Changes:
    paths: list[str] = field(default_factory=list)  # from the project's root; a rename gives both names
    unknown: str | None = None  # why there is no telling what has changed


def find(root: Path, spec: str | None) -> Changes:
    top = git.top(root)
    if spec not in (None, "-"):
        changes = _from_git(top, str(spec))
    elif spec is None and (sys.stdin is None or sys.stdin.isatty()) and "GITHUB_EVENT_PATH" not in os.environ:
        raise InputError("give a git range, such as main or main...HEAD, or pipe in the changed paths")
    elif paths := _from_stdin(spec):
        changes = Changes(paths)
    elif spec is None and (base := _event_base()):
        changes = _from_git(top, base)
    else:
        # A command that failed earlier in the pipe looks just like a change of nothing.
        return Changes(unknown="no range and no paths were given")
    relative = (os.path.relpath((top or root) / normalise(path), root) for path in changes.paths)
    return Changes(sorted(set(map(normalise, relative))), changes.unknown)


def _event_base() -> str | None:
    if base := actions.event_value("pull_request", "base", "sha"):
        # On this event, the default checkout is the base branch and holds none of the changes.
        apart = os.environ.get("GITHUB_EVENT_NAME") == "pull_request_target"
        return f"{base}...{actions.event_value('pull_request', 'head', 'sha') if apart else 'HEAD'}"
    base = actions.event_value("merge_group", "base_sha") or actions.event_value("before")
    return f"{base}..HEAD" if base else None


def _from_git(top: Path | None, spec: str) -> Changes:
    if top is None:
        raise InputError(
            f"{spec!r} is a git range, and this is not a git checkout; pipe in the paths instead"
        )
    if not spec:
        raise InputError("the range is empty; is a variable unset?")
    if git.is_shallow(top):
        return Changes(unknown="the clone is shallow (check out with fetch-depth: 0)")
    try:
        commits = git.endpoints(top, spec)
    except git.MissingHistoryError as error:
        return Changes(unknown=str(error))
    paths = git.names(top, *git.DIFF, "--name-only", "--no-renames", "-z", *commits)
    return Changes(paths + git.untracked(top) if len(commits) == 1 else paths)


def _from_stdin(spec: str | None) -> list[str]:
    if sys.stdin is None or (spec is None and sys.stdin.isatty()):
        return []
    text = inputs.decode(sys.stdin.buffer.read())
    if "\0" in text:
        return _without_statuses([name for name in text.split("\0") if name.strip()])
    paths: list[str] = []
    for line in filter(str.strip, re.split(r"[\r\n]", text)):
        if porcelain := _PORCELAIN.fullmatch(line):
            paths += porcelain[1].split(" -> ")
        else:
            paths += _without_statuses([name for name in line.split("\t") if name.strip()])
    return [git.unquote(path.strip()) for path in paths]


def _without_statuses(fields: list[str]) -> list[str]:
    """Unchanged, unless all of it has the shape of --name-status."""
    paths, at = [], 0
    while at < len(fields):
        names = 2 if fields[at][0] in "RC" else 1
        if not _STATUS.fullmatch(fields[at]) or at + names >= len(fields):
            return fields
        paths += fields[at + 1 : at + 1 + names]
        at += 1 + names
    return paths
