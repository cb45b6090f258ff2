"""Filling a stage with given weights.

Megatron's sharded state dict already says which part of which whole tensor each rank holds, so one
path serves every layout.
"""

from functools import lru_cache
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories
from megatron.core.models.gpt import GPTModel

from primus_core.backend import Model
from primus_core.training import Weights
from primus_kernels.layers.frozen_weights import as_tensor
from primus_megatron.model.names import recipes


def load_weights(stage: Any, model: Model, weights: Weights, *, only_unset: bool = False) -> None:
    """With `only_unset`, what Megatron's initialiser has filled is left alone."""
    fill(base_state(stage), model, weights, only_unset=only_unset)


def base_state(stage: Any) -> dict[str, Any]:
    """The sharded state dict of the model itself, frozen or not, without any adapters."""
    state = GPTModel.sharded_state_dict(stage, metadata={"dp_cp_group": stage.pg_collection.dp_cp})
    return {name: entry for name, entry in state.items() if not name.startswith("adapters.")}


@torch.no_grad()
def fill(state: dict[str, Any], model: Model, weights: Weights, *, only_unset: bool = False) -> None:
    known = recipes(model)
    weights = lru_cache(maxsize=2)(weights)  # the two halves of a gated projection come one after the other
    apply_factories(state)
    for shard in nested_values(state):
        if not isinstance(shard, ShardedTensor) or (only_unset and not vars(shard.data).get("needs_value")):
            continue
        rows, *rest = (
            slice(at, at + size) for at, size in zip(shard.global_offset, shard.local_shape, strict=True)
        )
        part = known[shard.key].part(weights, rows.start, rows.stop)[:, *rest]
        shard.data[: len(part)].copy_(as_tensor(part))
        shard.data[len(part) :].zero_()  # the vocabulary's padding
