"""Sharded weights, through Megatron's path for torch's FSDP2."""

from collections.abc import Callable
from typing import Any

import torch

from primus_megatron.model.megatron_fsdp import MegatronFSDPStage
from primus_megatron.model.sharded import ShardedStage


def wrapper(original: type) -> type:
    return ShardedStage


def megatron_wrapper(original: type) -> type:
    return MegatronFSDPStage


def with_experts(original: Callable[..., Any]) -> Callable[..., Any]:
    """Megatron's checks of FSDP, but for the one against expert parallelism, which only its own wrapper lacks."""

    def check(self: Any) -> None:
        layers = self.model.transformer
        ranks, layers.expert_model_parallel_size = layers.expert_model_parallel_size, 1
        original(self)
        layers.expert_model_parallel_size = ranks

    return check


def all_ranks(original: Callable[..., Any]) -> Callable[..., Any]:
    """Every rank holds a part of the gradient, so all of them make up its norm."""
    return lambda self: torch.distributed.group.WORLD


def with_state_dicts(original: Callable[..., Any]) -> Callable[..., Any]:
    def load(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs | {"skip_load_to_model_and_opt": False})

    return load
