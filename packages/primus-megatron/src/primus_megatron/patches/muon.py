"""Lets Megatron import the released emerging-optimizers. This module must not import Megatron."""

import sys
from importlib import import_module
from types import ModuleType


def legacy_soap(original: ModuleType | None) -> ModuleType:
    """Megatron asks for a name that comes after 0.3, and takes its absence for that of the whole package."""
    return sys.modules.setdefault(
        "emerging_optimizers.legacy_soap", original or import_module("emerging_optimizers.soap")
    )
