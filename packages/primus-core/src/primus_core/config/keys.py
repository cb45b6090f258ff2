"""The dotted keys of the schema."""

import ast
import inspect
import itertools
from collections.abc import Collection, Iterator
from functools import cache
from typing import Any, get_args

from pydantic.fields import FieldInfo

from primus_core.config.experiment import Experiment
from primus_core.settings.section import Section


@cache
def fields() -> dict[str, FieldInfo]:
    """Every key that takes a value."""
    return {key: field for key, field in _walk(Experiment, "") if section_of(field) is None}


@cache
def sections() -> dict[str, FieldInfo]:
    """Every key that holds other keys."""
    return {key: field for key, field in _walk(Experiment, "") if section_of(field) is not None}


def section_of(field: FieldInfo) -> type[Section] | None:
    options = get_args(field.annotation) if is_optional(field) else (field.annotation,)
    return next((each for each in options if isinstance(each, type) and issubclass(each, Section)), None)


def describe(key: str) -> str:
    """The docstring under a key's field. pydantic could collect them all, and would slow every command."""
    parent, _, name = key.rpartition(".")
    section = section_of(sections()[parent]) if parent else Experiment
    body = getattr(ast.parse(inspect.getsource(section or Experiment)).body[0], "body", [])
    for field, after in itertools.pairwise(body):
        match field, after:
            case ast.AnnAssign(target=ast.Name(id=found)), ast.Expr(value=ast.Constant(value=str(text))):
                if found.removesuffix("_") == name:
                    return " ".join(text.split())
    return ""


def is_optional(field: FieldInfo) -> bool:
    return type(None) in get_args(field.annotation)


def unlisted_keys(section: Section, listed: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Each key of an experiment, or of one of its sections, that is outside `listed` and not at its default.

    Listing a section covers none of its keys: list them one by one, or all as `section.*`. A section that is
    not listed comes out whole.
    """
    return _unlisted(section, listed, "")


def _walk(section: type[Section], prefix: str) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        key = prefix + (field.alias or name)
        yield key, field
        if inner := section_of(field):
            yield from _walk(inner, key + ".")


def _unlisted(section: Section, listed: Collection[str], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, field in type(section).model_fields.items():
        key, value = prefix + (field.alias or name), getattr(section, name)
        if f"{key}.*" in listed:
            continue
        if key not in listed:
            if value != field.get_default(call_default_factory=True):
                yield key, value
        elif isinstance(value, Section):
            yield from _unlisted(value, listed, key + ".")
