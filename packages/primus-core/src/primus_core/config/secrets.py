"""What may be shown, and what may be stored, of an environment variable's value.

`text` is always a value as it was written, with its `${VAR}` unexpanded.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from primus_core.config.tuning import TUNING_VARIABLES
from primus_core.files import write_whole

STORAGE_VARIABLES = ("AWS_", "FSSPEC_", "GCSFS_", "GOOGLE_", "HF_", "STORAGE_EMULATOR_HOST")
"""How the names begin that tell an object store's client where to connect, and as whom."""

_CREDENTIAL_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASS(WORD|WD)?|(API)?KEY|CREDENTIALS?|AUTH)(_|$)", re.I)
_CREDENTIAL_VALUE = re.compile(r"://[^/\s]*@|\bhf_\w{30,}")
_REFERENCE = re.compile(r"(?<!\$)\$\{[A-Za-z_]\w*(:-?)?\}")
_SETS_VARIABLES = re.compile(r"(--env[= ]|--export=|-e[= ]?(?=\w+=))(.*)", re.DOTALL)
# Replacing a value such as `1` or `true` wherever it occurs would garble a message.
_SHORTEST_REDACTED = 6


def shown_value(name: str, text: str) -> str:
    """A private value becomes a reference to its own name."""
    public = name in TUNING_VARIABLES and not _CREDENTIAL_VALUE.search(text)
    return text if public or not _REFERENCE.sub("", text) else f"${{{name}}}"


def stored_value(name: str, text: str) -> str:
    """For a file that only its owner reads. Even that holds no evident credential."""
    return f"${{{name}}}" if is_credential(name, text) and not _REFERENCE.search(text) else text


def is_credential(name: str, text: str) -> bool:
    return bool(text and (_CREDENTIAL_NAME.search(name) or _CREDENTIAL_VALUE.search(text)))


def withheld(shown: Mapping[str, str], env: Mapping[str, str]) -> dict[str, str]:
    """The variables of `env` whose values a plan's `env` does not give."""
    return {name: env[name] for name, text in shown.items() if "${" in text and env.get(name, text) != text}


def redact(message: str, private: Mapping[str, str]) -> str:
    """For text that Primus did not write, such as an engine's exception."""
    for name, value in sorted(private.items(), key=lambda item: -len(item[1])):
        if len(value) >= _SHORTEST_REDACTED:
            message = message.replace(value, f"${{{name}}}").replace(repr(value)[1:-1], f"${{{name}}}")
    return message


def rewrite_options(
    options: Sequence[str], change: Callable[[str, str], str | None], *, commas: bool
) -> Iterator[str]:
    """Options of Slurm or a container runtime, with `change(NAME, VALUE)` in place of each `NAME=VALUE`.

    None removes it. With `commas`, one option may set several variables.
    """
    joined = re.sub(r"\0(-e|--env)\0(?=\w+=)", "\0--env=", "".join(f"\0{word}" for word in options))
    for word in joined.split("\0")[1:]:
        if not (found := _SETS_VARIABLES.fullmatch(word)):
            yield word
            continue
        items = re.split(r",(?=\w+=)", found[2]) if commas else [found[2]]
        changed = [change(*item.split("=", 1)) if "=" in item else item for item in items]
        if any(changed):
            yield found[1] + ",".join(filter(None, changed))


def take_private(options: Sequence[str], *, commas: bool) -> tuple[list[str], dict[str, str]]:
    """The options without the private variables that they set, and those variables."""
    private: dict[str, str] = {}

    def keep_public(name: str, value: str) -> str | None:
        if shown_value(name, value) == value:
            return f"{name}={value}"
        private[name] = value
        return None

    return list(rewrite_options(options, keep_public, commas=commas)), private


def write_private(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    before = os.umask(0o077)
    try:
        write_whole(path, text)
    finally:
        os.umask(before)
    make_private(path)


def make_private(path: Path) -> None:
    """Leave a file, new or not, to its owner alone."""
    path.touch(0o600)
    path.chmod(0o600)
    # Root in a container would otherwise lock the user out of their own run.
    if os.geteuid() == 0 and (owner := path.parent.stat().st_uid) != path.stat().st_uid:
        os.chown(path, owner, -1, follow_symlinks=False)
