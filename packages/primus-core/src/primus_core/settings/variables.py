"""`${VAR}`, `${VAR:default}` and `${VAR:-default}` in values. `$${` is a literal `${`."""

import json
import os
import re
from typing import Any

# A default may hold one more level of variables.
_VARIABLE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_]\w*)(?:(:-?)((?:[^{}]|\{[^{}]*\})*))?\})?")
# Set for a submitted job: as JSON, the variables that its file refers to, as they were at submission.
SUBMITTED = "_PRIMUS_VARIABLES"


class _Expanded(str):
    written: str


def expand(text: str) -> str:
    """Raises ValueError for a variable that is unset and has no default."""
    if "${" not in text:
        return text
    value = _Expanded(_VARIABLE.sub(_value, text))
    value.written = text
    return value


def as_written(value: Any) -> Any:
    """The inverse of `expand`, for text and for lists and mappings of it."""
    if isinstance(value, dict):
        return {name: as_written(item) for name, item in value.items()}
    if isinstance(value, list):
        return [as_written(item) for item in value]
    if isinstance(value, _Expanded):
        return value.written
    return value.replace("${", "$${") if isinstance(value, str) else value


def referenced(text: str) -> set[str]:
    return set(re.findall(r"(?<!\$)\$\{(\w+)", text))


def _value(match: re.Match[str]) -> str:
    name, separator, default = match.groups()
    if match[0] == "$${":
        return "${"
    if name is None:
        raise ValueError("expected ${NAME}, ${NAME:default} or ${NAME:-default}; write $${ for a literal ${")
    value = json.loads(os.environ.get(SUBMITTED, "{}")).get(name, os.environ.get(name))
    # As in a shell, `:-` also replaces an empty value.
    if value is not None and (value or separator != ":-"):
        return str(value)
    if separator is None:
        raise ValueError(f"the variable {name} is not set. Set it, or give a default: ${{{name}:default}}")
    return expand(default)
