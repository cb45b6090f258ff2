"""Nested values by dotted key."""

from collections.abc import Mapping
from typing import Any

from primus_core.settings.section import Section


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict) and value:
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def nest(flat: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *path, name = key.split(".", 1 if key.startswith("env.") else -1)
        node = tree
        for part in path:
            node = node.setdefault(part, {})
        node[name] = value
    return tree


def with_settings[T: Section](section: T, values: Mapping[str, Any]) -> T:
    """By dotted key. A section that is switched off stays so."""
    for key, value in values.items():
        name, _, rest = key.partition(".")
        inner = getattr(section, name)
        section = section.model_copy(
            update={name: inner and with_settings(inner, {rest: value}) if rest else value}
        )
    return section
