"""`${VAR}`, `${VAR:default}` and `${VAR:-default}` in values. `$${` is a literal `${`."""

import os
import re

# A default may hold one more level of variables.
_VARIABLE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_]\w*)(?:(:-?)((?:[^{}]|\{[^{}]*\})*))?\})?")


def expand(text: str) -> str:
    """Raises ValueError for a variable that is unset and has no default."""
    return _VARIABLE.sub(_value, text)


def escape(text: str) -> str:
    return text.replace("${", "$${")


def _value(match: re.Match[str]) -> str:
    name, separator, default = match.groups()
    if match[0] == "$${":
        return "${"
    if name is None:
        raise ValueError("expected ${NAME}, ${NAME:default} or ${NAME:-default}; write $${ for a literal ${")
    value = os.environ.get(name)
    # As in a shell, `:-` also replaces an empty value.
    if value is not None and (value or separator != ":-"):
        return value
    if separator is None:
        raise ValueError(f"the variable {name} is not set. Set it, or give a default: ${{{name}:default}}")
    return expand(default)
