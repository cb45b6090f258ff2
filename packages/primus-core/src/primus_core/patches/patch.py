"""A patch as data, and the decision whether it applies."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from primus_core.errors import ConfigError, PrimusError, suggest

if TYPE_CHECKING:
    from primus_core.plan import Request


@dataclass(frozen=True)
class Replace:
    target: str
    """`module:attribute`, where the attribute may be dotted."""
    make: str
    """`module:function` that gets the original and returns its replacement.

    Named, not imported, so that listing patches does not load the engine.
    """
    optional_import: bool = False
    """The engine defines this name only when an optional package is installed. `make` then gets None."""


@dataclass(frozen=True)
class Patch:
    id: str
    reason: str
    targets: Sequence[Replace]
    engine: str
    """The PEP 440 range of the engine that the patch was written against."""
    phase: Literal["before_import", "before_train"] = "before_train"
    """`before_import` patches go first, for what the engine reads while it is imported."""
    skip: Callable[["Request"], str | None] = lambda request: None
    """Says why the patch is not needed for this run, or None."""
    required: bool = False
    """The run cannot be right without it, so `PRIMUS_PATCHES` does not switch it off."""


def unselected(patches: Sequence[Patch]) -> frozenset[str]:
    """The patches that `PRIMUS_PATCHES` (`all`, `none`, or ids separated by commas) leaves out."""
    ids = [patch.id for patch in patches]
    asked = os.environ.get("PRIMUS_PATCHES", "").replace(",", " ").split() or ["all"]
    if asked == ["all"]:
        return frozenset()
    for name in [] if asked == ["none"] else asked:
        if name not in ids:
            raise ConfigError(
                f"PRIMUS_PATCHES: there is no patch {name!r}.{suggest(name, ids)} Expected all, none, "
                f"or a list from: {', '.join(ids)}."
            )
    return frozenset(patch.id for patch in patches if patch.id not in asked and not patch.required)


def decide(patches: Sequence[Patch], request: "Request", engine_version: str) -> dict[str, str | None]:
    """For each patch, why it is skipped, or None. Refuses two claims on one target."""
    from packaging.specifiers import SpecifierSet

    decisions: dict[str, str | None] = {}
    claims: dict[str, str] = {}
    for patch in patches:
        if patch.id in decisions:
            raise PrimusError(f"two patches have the id {patch.id}")
        skipped = "left out by PRIMUS_PATCHES" if patch.id in request.unselected else patch.skip(request)
        if not skipped and not SpecifierSet(patch.engine).contains(engine_version, prereleases=True):
            skipped = f"written for engine versions {patch.engine}, and this is {engine_version}"
            if patch.required:
                raise PrimusError(f"this run needs the patch {patch.id}, which is {skipped}")
        decisions[patch.id] = skipped
        for replace in () if skipped else patch.targets:
            if (owner := claims.setdefault(replace.target, patch.id)) != patch.id:
                raise PrimusError(f"the patches {owner} and {patch.id} both claim {replace.target}")
    return decisions
