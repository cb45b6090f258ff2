"""The base of every part of an experiment, and the value types they share.

Values arrive as text, exactly as typed, and take the type of the field that they land in.
"""

import re
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,
    )


def _whole(value: Any) -> Any:
    """Read `1e4` as 10000. Anything else is left for pydantic to judge."""
    if not isinstance(value, str):
        return value
    try:
        number = Decimal(value)
    except InvalidOperation:
        return value
    return int(number) if number.is_finite() and number.adjusted() < 19 and number == int(number) else value


def _with_suffix(value: Any) -> Any:
    """Read `1.5T` as 1.5e12."""
    if not isinstance(value, str):
        return value
    if found := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMBT])", value.upper()):
        return _whole(f"{found[1]}e{3 * ('KMBT'.index(found[2]) + 1)}")
    if not isinstance(number := _whole(value), int):
        raise ValueError(f"expected a whole number of tokens, such as 500M, 100B, 1.5T or 2e9; got {value!r}")
    return number


def _listed(value: Any) -> Any:
    return () if value is None else [value] if isinstance(value, str | dict) else value


Listed = BeforeValidator(_listed)  # one item stands for a list of it
Whole = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_whole)]
Size = Annotated[int, Field(gt=0), BeforeValidator(_whole)]
TokenCount = Annotated[int, Field(gt=0), BeforeValidator(_with_suffix)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


class Conflict(ValueError):
    """Values that are each valid but do not fit together. `keys` are relative to the section."""

    def __init__(self, message: str, *keys: str) -> None:
        super().__init__(message)
        self.keys = keys
