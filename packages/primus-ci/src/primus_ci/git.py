"""Questions put to git."""

import os
import re
import subprocess
from pathlib import Path

from primus_ci.result import InputError

# Settings of the user's that would hide a change, or alter the output.
DIFF = ("diff", "--no-ext-diff", "--no-textconv", "--no-color", "--no-relative", "--ignore-submodules=none")
_ESCAPE = re.compile(rb"\\([0-3][0-7]{2}|.)")
_LETTERS = dict(zip(b"abfnrtv", b"\a\b\f\n\r\t\v", strict=True))


class GitError(InputError):
    pass


class MissingHistoryError(InputError):
    """The range is well-formed, but this clone cannot say what it changes."""


def run(folder: Path, *args: str) -> str:
    try:
        done = subprocess.run(["git", *args], cwd=folder, capture_output=True, stdin=subprocess.DEVNULL)
    except FileNotFoundError as error:
        raise GitError("git is not installed") from error
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise GitError(f"git {args[0]}: {cause or f'exit status {done.returncode}'}")
    return os.fsdecode(done.stdout)


def names(folder: Path, *args: str) -> list[str]:
    """The output of a command that was given -z."""
    return run(folder, *args).split("\0")[:-1]


def top(folder: Path) -> Path | None:
    return next((parent for parent in (folder, *folder.parents) if (parent / ".git").exists()), None)


def is_shallow(folder: Path) -> bool:
    return run(folder, "rev-parse", "--is-shallow-repository").strip() == "true"


def untracked(folder: Path) -> list[str]:
    return names(folder, "ls-files", "-z", "--others", "--exclude-standard")


def endpoints(folder: Path, spec: str) -> list[str]:
    """The commits to give `git diff`: two, or one where the other side is the working tree."""
    first, dots, second = [*re.split(r"(\.{2,3})", spec, maxsplit=1), "", ""][:3]
    old, new = _commit(folder, first or "HEAD"), _commit(folder, second or "HEAD")
    if dots != "..":
        try:
            old = run(folder, "merge-base", old, new).strip()
        except GitError as error:
            raise MissingHistoryError(f"the ends of {spec} have no common ancestor in this clone") from error
    return [old, new] if dots else [old]


def _commit(folder: Path, revision: str) -> str:
    try:
        return run(folder, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").strip()
    except GitError as error:
        # A full hash comes from an event, not from a keyboard: it is gone after a force push.
        if is_shallow(folder) or re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", revision):
            raise MissingHistoryError(f"{revision} is not in this clone") from error
        raise InputError(f"{revision!r} is not a commit in this repository") from error


def unquote(name: str) -> str:
    """Undo the C-style quotes that git puts round unusual file names."""
    if len(name) < 2 or not name.startswith('"') or not name.endswith('"'):
        return name

    def byte(match: re.Match[bytes]) -> bytes:
        code = match[1]
        return bytes([int(code, 8) if len(code) == 3 else _LETTERS.get(code[0], code[0])])

    return os.fsdecode(_ESCAPE.sub(byte, os.fsencode(name[1:-1])))
