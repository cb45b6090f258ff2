"""What a GitHub Actions runner offers a step: its event, its summary, its outputs and annotations."""

import json
import os
from pathlib import Path
from typing import Any

from primus_ci import markdown
from primus_ci.config import dig
from primus_ci.result import InputError

SUMMARY_LIMIT = 1024 * 1024  # GitHub drops a step's whole summary beyond this
_KEPT_FREE = 64 * 1024  # for the tables of later commands in the same step


def file_named_by(variable: str, flag: str) -> Path:
    if not os.environ.get(variable):
        raise InputError(f"{flag} appends to the file that ${variable} names, and that variable is not set")
    return Path(os.environ[variable])


def event_value(*keys: str) -> Any:
    """A value from the payload of the event that started the run, or None."""
    path = os.environ.get("GITHUB_EVENT_PATH")
    if not path:
        return None
    try:
        value = json.loads(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the event that $GITHUB_EVENT_PATH names: {error}") from error
    return dig(value, *keys)


def append_summary(path: Path, text: str) -> None:
    room = SUMMARY_LIMIT - (path.stat().st_size if path.is_file() else 0) - len("\n\n")
    if fitted := markdown.cut(text, max(room - _KEPT_FREE, room // 2)):
        _append(path, fitted + "\n\n")
    else:
        raise InputError(f"{path} has reached GitHub's limit of 1 MiB; run this command in a step of its own")


def append_outputs(path: Path, outputs: dict[str, str]) -> None:
    _append(path, "".join(f"{name}={value}\n" for name, value in outputs.items()))


def _append(path: Path, text: str) -> None:
    try:
        with path.open("ab") as file:
            file.write(text.encode(errors="replace"))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def annotation(level: str, message: str, **properties: str | int | None) -> str:
    def escape(text: str, special: str) -> str:
        return "".join(f"%{ord(char):02X}" if char in special else char for char in text)

    shown = ",".join(f"{key}=" + escape(str(value), "%\r\n:,") for key, value in properties.items() if value)
    return f"::{level} {shown}::" + escape(message, "%\r\n")
