"""Letting an op add a weight's gradient straight to Megatron's fp32 buffer."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor


def with_buffers(config: TransformerConfig, *weights: Any) -> tuple[tuple[Tensor, ...], Any]:
    """The weights to compute with, and their buffers, or None where autograd must carry the gradients."""
    if not (
        config.gradient_accumulation_fusion
        and torch.is_grad_enabled()
        and all(weight.requires_grad for weight in weights)
    ):
        return weights, None
    return tuple(_AlreadyAdded.apply(weight) for weight in weights), tuple(
        weight.main_grad for weight in weights
    )


class _AlreadyAdded(torch.autograd.Function):
    """Megatron's hook must still fire, to start the reduction. It gets a placeholder, and is told not to add it."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.weight = weight
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, nothing: None) -> Tensor:
        ctx.weight.grad_added_to_main_grad = True
        return torch.empty_like(ctx.weight)
