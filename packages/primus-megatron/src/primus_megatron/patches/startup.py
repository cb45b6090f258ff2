"""Replacements for parts of Megatron's start-up."""

import os
from collections.abc import Callable
from typing import Any

from primus_megatron.config.attention import VARIABLES

type Function = Callable[..., Any]


def do_nothing(original: Function) -> Function:
    return lambda *args, **kwargs: None


def named_step(original: Function) -> Function:
    def resolve(load_dir: str, *, ckpt_step: int | None = None) -> Any:
        return (ckpt_step, False, "primus.json") if ckpt_step else original(load_dir)

    return resolve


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
