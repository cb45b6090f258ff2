"""Filling a stage with given weights.

Megatron's sharded state dict already says which part of which whole tensor each rank holds, so one
path serves every layout.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories

from primus_core.backend import Model
from primus_core.training import Weights
from primus_megatron.model.names import name_map


@torch.no_grad()
def load_weights(stage: Any, model: Model, weights: Weights) -> None:
    names = name_map(model)

    @lru_cache(maxsize=1)  # the two halves of a gated projection come one after the other
    def whole(key: str) -> torch.Tensor:
        return torch.from_numpy(names[key].join(weights).astype(np.float32, copy=False))

    state = stage.sharded_state_dict(metadata={"dp_cp_group": stage.pg_collection.dp_cp})
    apply_factories(state)
    for shard in nested_values(state):
        if isinstance(shard, ShardedTensor):
            spans = zip(shard.global_offset, shard.local_shape, strict=True)
            part = whole(shard.key)[tuple(slice(start, start + size) for start, size in spans)]
            shard.data[: len(part)].copy_(part)
            shard.data[len(part) :].zero_()  # the vocabulary's padding
