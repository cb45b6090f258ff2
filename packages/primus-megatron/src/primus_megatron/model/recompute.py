"""Large activations that are cheap to make again, dropped after use."""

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


def remade(make: Callable[[Tensor], Tensor], use: Callable[[Tensor], Tensor], source: Tensor) -> Tensor:
    """`use(make(source))`, where `use` keeps no copy of its input. The backward makes that again."""
    made = make(source)
    identity, source = (made.data_ptr(), made.numel()), source.detach()

    def pack(saved: Tensor) -> Any:
        return saved.shape if (saved.data_ptr(), saved.numel()) == identity else saved.detach()

    def unpack(kept: Any) -> Tensor:
        return kept if isinstance(kept, Tensor) else make(source).view(kept)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        return use(made)
