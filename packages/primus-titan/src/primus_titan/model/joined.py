"""Several linears on one input, as one matmul."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from primus_kernels import accumulate_weight_grad
from primus_titan.model.sums import Sums, expect_fp32


def paired_linear(x: Tensor, first: Tensor, second: Tensor) -> Any:
    """The two outputs side by side."""
    return _Paired.apply(x, first, second)


def summed_linear(x: Tensor, *weights: Tensor, sums: Sums, groups: int = 1) -> Any:
    """The outputs side by side. With `groups`, the first part of each comes first, then the second of each."""
    if not torch.is_grad_enabled():
        return x @ _join(weights, groups).T
    expect_fp32(*weights)
    return _Summed.apply(x, groups, sums, *weights)


def _join(weights: Sequence[Tensor], groups: int) -> Tensor:
    if len(weights) == 1:
        return weights[0]
    return torch.cat([each.unflatten(0, (groups, -1)) for each in weights], 1).flatten(0, 1)


class _Paired(torch.autograd.Function):
    """The joined weight is not saved, or it would outlive FSDP's resharding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, first: Tensor, second: Tensor) -> Tensor:
        ctx.save_for_backward(x, first, second)
        return x @ torch.cat([first, second]).T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        x, first, second = ctx.saved_tensors
        return gradient @ torch.cat([first, second]), *(gradient.flatten(0, 1).T @ x.flatten(0, 1)).chunk(2)


class _Summed(torch.autograd.Function):
    """Where the weights stay whole through a step, they are joined once for it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: int, sums: Sums, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.groups, ctx.sums, ctx.weights = groups, sums, weights
        if id(weights[0]) not in sums.joined:
            sums.joined[id(weights[0])] = _join(weights, groups)
        return x @ sums.joined[id(weights[0])].T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x,), sums, weights = ctx.saved_tensors, ctx.sums, ctx.weights
        for_x = gradient @ sums.joined[id(weights[0])]
        accumulate_weight_grad(whole := sums.total("product", *weights), gradient, x)
        if not sums.last:
            return for_x, None, None, *[None] * len(weights)
        del sums.joined[id(weights[0])]
        parts = whole.unflatten(0, (ctx.groups, -1)).split([len(each) // ctx.groups for each in weights], 1)
        return for_x, None, None, *(part.flatten(0, 1) for part in parts)
