"""`train.recompute: selective`: large activations that are cheap to make again are dropped after use."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.tensor_parallel import CheckpointWithoutOutput
from megatron.core.transformer import TransformerConfig
from torch import Tensor


def through(
    config: TransformerConfig, make: Callable[..., Any], use: Callable[[Any], Tensor], *inputs: Tensor
) -> Tensor:
    """`use(make(*inputs))`. Under selective recompute, what `make` returned is freed until the backward."""
    if config.recompute_granularity != "selective" or not torch.is_grad_enabled():
        return use(make(*inputs))
    checkpoint = CheckpointWithoutOutput()
    result = use(checkpoint.checkpoint(make, *inputs))
    checkpoint.discard_output_and_register_recompute(result)
    return result
