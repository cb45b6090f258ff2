"""Replacements for parts of Megatron's start-up."""

import os
from collections.abc import Callable
from typing import Any

from primus_megatron.config.attention import VARIABLES

type Function = Callable[..., Any]


def do_nothing(original: Function) -> Function:
    return lambda *args, **kwargs: None


def keep_baked_variables(original: Function) -> Function:
    def check(config: Any) -> None:
        # Under `auto` Megatron insists on all three being 1. Its check still runs for a named backend.
        chosen = (
            {name: os.environ.pop(name) for name in VARIABLES}
            if config.attention_backend.name == "auto"
            else {}
        )
        original(config)
        os.environ.update(chosen)

    return check


def refill_by_copy(original: Any) -> Callable[[], Callable[[Any, Any], None]]:
    """Megatron builds an extension to point a freed output at its recomputed twin. A copy needs none."""

    def refill(freed: Any, recomputed: Any) -> None:
        source = recomputed.untyped_storage()
        freed.untyped_storage().resize_(source.nbytes())
        freed.untyped_storage().copy_(source)

    return lambda: refill
