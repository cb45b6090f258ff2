"""TorchTitan's settings, read from its own config classes."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from torchtitan.config import JobConfig

from primus_core.backend import NativeKey
from primus_titan.config.refused import why_refused

type Kind = Literal["bool", "int", "float", "text", "any"]

_KINDS: dict[Any, Kind] = {bool: "bool", int: "int", float: "float", str: "text"}
# TorchTitan types these as text, and passes over a value that it does not know.
_CHOICES = {
    "compile.components": ("model", "loss"),
    "activation_checkpoint.determinism_check": ("default", "none"),
}


def read_schema() -> list[NativeKey]:
    return list(_keys(JobConfig, ""))


def _keys(section: Any, prefix: str) -> Iterator[NativeKey]:
    for field in fields(section):
        if is_dataclass(field.type):
            yield from _keys(field.type, f"{prefix}{field.name}.")
        else:
            yield _key(prefix + field.name, field.type)


def _key(name: str, annotation: Any) -> NativeKey:
    if get_origin(annotation) in (Union, UnionType):
        annotation = next(each for each in get_args(annotation) if each is not NoneType)
    if many := get_origin(annotation) is list:
        annotation = get_args(annotation)[0]
    choices = get_args(annotation) if get_origin(annotation) is Literal else _CHOICES.get(name, ())
    kind: Kind = "text" if choices else _KINDS.get(annotation, "any")
    return NativeKey(name, kind, many=many, choices=choices, refused=why_refused(name))
