"""Applying patches, and seeing whether they were ever called."""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

from primus_core.errors import PrimusError
from primus_core.patches.patch import Patch, Replace


class AppliedPatches:
    """Raises when a patch fails, which ends the worker before it trains."""

    def __init__(self, patches: Sequence[Patch]) -> None:
        self._called: dict[str, bool] = {}
        for patch in sorted(patches, key=lambda patch: patch.phase != "before_import"):
            for replace in patch.targets:
                try:
                    self._apply(patch, replace)
                except Exception as error:
                    raise PrimusError(f"the patch {patch.id} failed on {replace.target}: {error}") from error

    def never_called(self) -> list[str]:
        """Patches that replace functions, none of which has run."""
        return [name for name, called in self._called.items() if not called]

    def _apply(self, patch: Patch, replace: Replace) -> None:
        module, _, path = replace.target.partition(":")
        inside, _, name = path.rpartition(".")
        owner = pkgutil.resolve_name(f"{module}:{inside}")
        original = getattr(owner, name, None) if replace.optional_import else getattr(owner, name)
        replacement = pkgutil.resolve_name(replace.make)(original)
        stored = vars(owner).get(name)
        wrap: Callable[[Any], Any] = staticmethod if isinstance(stored, staticmethod) else lambda value: value
        if inspect.isfunction(replacement):
            self._called.setdefault(patch.id, False)
            replacement = self._watched(patch.id, owner, name, replacement, wrap)
        setattr(owner, name, wrap(replacement))

    def _watched(
        self, patch: str, owner: Any, name: str, function: Callable[..., Any], wrap: Callable[[Any], Any]
    ) -> Callable[..., Any]:
        """A stand-in that notes its first call and then steps aside, so that later calls cost nothing."""

        @functools.wraps(function)
        def first_call(*args: Any, **kwargs: Any) -> Any:
            self._called[patch] = True
            if getattr(owner, name, None) is first_call:
                setattr(owner, name, wrap(function))
            return function(*args, **kwargs)

        return first_call
