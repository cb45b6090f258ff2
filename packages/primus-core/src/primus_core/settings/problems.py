"""pydantic's findings in the words of someone editing a file."""

import re

from pydantic_core import ErrorDetails

from primus_core.errors import suggest
from primus_core.settings.variables import as_written

_WANTED = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text",
    "tuple": "a list",
    "dict": "a mapping",
    "model": "a mapping",
}


def expected(error: ErrorDetails) -> str:
    kind, got = error["type"], error["input"]
    shown = "no value" if got is None else repr(as_written(got))
    if got is not None and (error["loc"][:1] == ("env",) or "options" in error["loc"]):
        shown = "a list" if isinstance(got, list) else "a mapping"  # which may hold a private value
    if kind == "missing":
        return "needs a value"
    if kind == "extra_forbidden":
        return "unknown key"
    if kind == "value_error":
        return str(error["ctx"]["error"])
    if kind == "literal_error":
        choices = re.findall(r"'([^']*)'", error["ctx"]["expected"])
        return f"expected one of {', '.join(choices)}; got {shown}.{suggest(str(got), choices)}"
    wanted = _WANTED.get(kind.partition("_")[0]) or error["msg"].replace("Input should be", "a number")
    return f"expected {wanted}, got {shown}"
