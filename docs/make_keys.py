"""Writes keys.md from the schema: `uv run docs/make_keys.py`."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from primus_core.config import keys


def choices(annotation):
    annotation = getattr(annotation, "__value__", annotation)
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in choices(inner)]


def row(key, field):
    text = keys.describe(key)
    if options := choices(field.annotation):
        text += " One of " + ", ".join(f"`{each}`" for each in options) + "."
    value = None if field.is_required() else field.get_default(call_default_factory=True)
    default = "" if value is None or "Default:" in text else f"`{json.dumps(value).replace('"', '')}`"
    return f"| `{key}` | {default} | {text} |"


def page():
    lines = ["# Keys", "", "Generated from the schema by `docs/make_keys.py`."]
    for name in ["", *keys.sections()]:
        if name:
            summary = " ".join(keys.section_of(keys.sections()[name]).__doc__.split())
            lines += ["", f"## {name}", "", summary]
        lines += ["", "| Key | Default | Meaning |", "|---|---|---|"]
        lines += [row(key, field) for key, field in keys.fields().items() if key.rpartition(".")[0] == name]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("keys.md").write_text(page())
