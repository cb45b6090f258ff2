"""Everything that a release offers, one fact a line.

`python tests/harness/surface.py` adds today's lines to tests/released/surface.txt, and removes none.
"""

import argparse
import dataclasses
import inspect
from importlib import import_module, metadata
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

from primus_ci.cli import _parser as ci_parser
from primus_core.backends.registry import backend_names, require_backend
from primus_core.cli.parser import build
from primus_core.config import keys
from primus_core.config.presets import SHIPPED

FILE = Path(__file__).parents[1] / "released" / "surface.txt"
MODULES = ("primus_core", "primus_core.backend", "primus_core.training", "primus_kernels", "primus_ci")


def offered():
    lines = {*_commands(build(None), "primus"), *_commands(ci_parser(), "primus-ci")}
    for key, field in keys.fields().items():
        lines |= {f"key {key}", *(f"key {key} = {choice}" for choice in _choices(field.annotation))}
    lines |= {f"preset {path.stem}" for path in SHIPPED.glob("*.yaml")}
    for name in backend_names():
        lines |= {f"alias {name}.{each.native} for {each.neutral}" for each in require_backend(name).aliases}
    scripts = metadata.entry_points(group="console_scripts")
    lines |= {f"command {each.name}" for each in scripts if each.name.startswith("primus")}
    for module in map(import_module, MODULES):
        for name in module.__all__:
            lines |= set(_python(f"{module.__name__}.{name}", getattr(module, name)))
    return lines


def _commands(parser, name):
    yield f"command {name}"
    children = dict(getattr(parser, "commands", {}))
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            children |= action.choices
            continue
        for flag in set(action.option_strings) - {"-h", "--help"}:
            yield f"flag {name} {flag}"
            yield from (f"flag {name} {flag} {choice}" for choice in action.choices or ())
    for word, child in children.items():
        yield from _commands(child, f"{name} {word}")


def _choices(annotation):
    annotation = getattr(annotation, "__value__", annotation)
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return [choice for each in get_args(annotation) for choice in _choices(each)]


def _python(name, thing):
    yield f"python {name}"
    if inspect.isclass(thing):
        members = {*vars(thing), *inspect.get_annotations(thing)}
        if issubclass(thing, BaseModel):
            members -= {*dir(BaseModel), "model_post_init"}
        for member in members:
            if not member.startswith("_"):
                yield from _python(f"{name}.{member}", getattr(thing, member, None))
    if inspect.isroutine(thing) or dataclasses.is_dataclass(thing):
        yield from _parameters(name, thing)


def _parameters(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        yield f"python {name}({each.name})"
        if each.kind is not each.KEYWORD_ONLY:
            yield f"python {name}({each.name}) at {place}"
        if each.default is not each.empty:
            yield f"python {name}({each.name}) is optional"


if __name__ == "__main__":
    FILE.write_text("".join(f"{line}\n" for line in sorted(offered() | set(FILE.read_text().splitlines()))))
