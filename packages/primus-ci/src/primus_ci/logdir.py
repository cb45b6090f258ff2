"""`primus-ci log-dir`."""

import os
import re
from argparse import Namespace
from datetime import UTC, datetime, timedelta
from pathlib import Path

from primus_ci import actions, git
from primus_ci.result import InputError, Result


def run(args: Namespace) -> Result:
    kind, commit, time = _kind(), _commit(), datetime.now(UTC)
    if args.create and not args.create.isprintable():
        raise InputError(f"--create {args.create!r}: the path holds a control character")
    while True:
        name = f"{kind}-{time:%Y%m%d-%H%M%S}-{commit}"
        path = str(Path(args.create or "", name))
        if args.create is None or _claim(Path(path)):
            break
        time += timedelta(seconds=1)
    return Result(path, {"name": name, "path": path, "kind": kind, "commit": commit}, {"log-dir": path})


def _claim(folder: Path) -> bool:
    """False if another job has taken the name: mkdir decides that atomically."""
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        if folder.exists():
            return False
        raise InputError(f"cannot create {folder}: {error.strerror}") from error
    return True


def _kind() -> str:
    if isinstance(number := actions.event_value("pull_request", "number"), int):
        return f"pr-{number}"
    ref = os.environ.get("GITHUB_REF") or _local_ref()
    if pull := re.match(r"refs/pull/(\d+)/|refs/heads/gh-readonly-queue/.+/pr-(\d+)-", ref):
        return f"pr-{pull[1] or pull[2]}"
    if ref.startswith("refs/tags/"):
        return "tag"
    default = actions.event_value("repository", "default_branch")
    return (
        "main"
        if ref.removeprefix("refs/heads/") in ([default] if default else ["main", "master"])
        else "others"
    )


def _local_ref() -> str:
    here = Path.cwd()
    if git.top(here) is None:
        return ""
    if branch := git.run(here, "branch", "--show-current").strip():
        return f"refs/heads/{branch}"
    return git.run(here, "for-each-ref", "--points-at=HEAD", "--count=1", "--format=%(refname)", "refs/tags")


def _commit() -> str:
    try:
        commit = os.environ.get("GITHUB_SHA") or git.run(Path.cwd(), "rev-parse", "--verify", "HEAD").strip()
    except git.GitError as error:
        raise InputError(f"no commit to name: $GITHUB_SHA is not set, and {error}") from error
    if not re.fullmatch(r"[0-9a-f]{7,64}", commit):
        raise InputError(f"$GITHUB_SHA is {commit!r}; expected a commit hash")
    return commit[:7]
