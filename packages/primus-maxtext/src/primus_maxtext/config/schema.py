"""MaxText's settings, read from its own config classes."""

import enum
import inspect
import types
import typing
from typing import Any, Literal

from maxtext.configs.types import MaxTextConfig

from primus_core.backend import NativeKey
from primus_maxtext.config.refused import why_refused

type Kind = Literal["bool", "int", "float", "text", "path", "any"]


def read_schema() -> list[NativeKey]:
    groups = {name: each.__name__ for each in MaxTextConfig.__mro__ for name in inspect.get_annotations(each)}
    keys = []
    for name, field in MaxTextConfig.model_fields.items():
        options = _options(field.annotation)
        keys.append(
            NativeKey(
                name,
                "path" if name.endswith("_dir") else _kind(options),
                choices=_choices(options),
                help=field.description or "",
                refused=why_refused(name, groups[name]),
            )
        )
    return keys


def _options(annotation: Any) -> list[Any]:
    union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    options = typing.get_args(annotation) if union else [annotation]
    plain = [each.__origin__ if typing.get_origin(each) is typing.Annotated else each for each in options]
    return [each for each in plain if each is not types.NoneType]


def _kind(options: list[Any]) -> Kind:
    if options == [bool]:
        return "bool"
    if all(each in (int, float) for each in options):
        return "float" if float in options else "int"
    return "text" if options == [str] or _choices(options) else "any"


def _choices(options: list[Any]) -> tuple[str, ...]:
    only = options[0] if len(options) == 1 else None
    if isinstance(only, enum.EnumType):
        return tuple(str(member.value) for member in typing.cast(Any, only))
    return tuple(map(str, typing.get_args(only))) if typing.get_origin(only) is Literal else ()
