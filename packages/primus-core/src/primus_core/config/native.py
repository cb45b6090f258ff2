"""An engine's own settings: their schema, its cache, and their neutral names."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from primus_core.errors import suggest
from primus_core.settings.layers import absolute
from primus_core.settings.problems import expected
from primus_core.settings.section import Whole
from primus_core.settings.setting import Raw, Setting


@dataclass(frozen=True)
class NativeKey:
    """One setting of an engine."""

    name: str
    kind: Literal["bool", "int", "float", "text", "path", "any"]
    """`any` takes text or a list of it as typed, and leaves the reading to the backend."""
    many: bool = False
    choices: tuple[str, ...] = ()
    other_names: tuple[str, ...] = ()
    help: str = ""
    refused: str | None = None
    """Why the key cannot be set here, and what to use in its place."""


def _same(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Alias:
    """A neutral key and the engine's name for it. Users may write either."""

    neutral: str
    native: str
    to_native: Callable[[Any], Any] = _same
    to_neutral: Callable[[Any], Any] = _same
    """Gets the value as typed. May raise ValueError."""


def convert(key: NativeKey, setting: Setting) -> Any:
    """Give a value the type that the engine declares. None stands for the engine's default."""
    value = setting.value
    if value is None or key.kind == "any":
        return value
    if key.many:
        return [_convert_one(key, setting, item) for item in (value if isinstance(value, list) else [value])]
    return _convert_one(key, setting, value)


def as_bool(value: Raw) -> bool:
    """Read a switch as the schema does. Raises ValueError."""
    try:
        return bool(_adapter("bool").validate_python(value))
    except ValidationError as error:
        raise ValueError(expected(error.errors()[0])) from None


def _convert_one(key: NativeKey, setting: Setting, raw: Raw) -> Any:
    try:
        value = _adapter(key.kind).validate_python(raw)
    except ValidationError as error:
        raise setting.error(expected(error.errors()[0])) from None
    if key.choices and str(value) not in key.choices:
        hint = suggest(str(value), key.choices)
        raise setting.error(f"expected one of {', '.join(key.choices)}; got {raw!r}.{hint}")
    return str(absolute(value, setting.folder)) if key.kind == "path" else value


@cache
def _adapter(kind: str) -> TypeAdapter[Any]:
    types: dict[str, Any] = {"bool": bool, "int": Whole, "float": FiniteFloat}
    return TypeAdapter(types.get(kind, str))
