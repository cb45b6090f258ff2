"""Several linears on one input, as one matmul."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from primus_kernels import accumulate_weight_grad
from primus_titan.model.sums import Sums, expect_fp32


def joined_linear(x: Tensor, *weights: Tensor, groups: int = 1, sums: Sums | None) -> Any:
    """The outputs side by side. With `groups`, the first part of each comes first, then the second of each."""
    if sums:
        expect_fp32(*weights)
    return _Joined.apply(x, groups, sums, *weights)


def _join(weights: Sequence[Tensor], groups: int) -> Tensor:
    if len(weights) == 1:
        return weights[0]
    return torch.cat([each.unflatten(0, (groups, -1)) for each in weights], 1).flatten(0, 1)


class _Joined(torch.autograd.Function):
    """The joined weight is not saved, or it would outlive FSDP's resharding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: int, sums: Sums | None, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(x, *weights)
        # Recomputation unpacks copies, and a sum is found by its weight's identity.
        ctx.groups, ctx.sums, ctx.owners = groups, sums, weights if sums else ()
        return x @ _join(weights, groups).T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), groups = ctx.saved_tensors, ctx.groups
        for_x = gradient @ _join(weights, groups)
        if ctx.sums:
            accumulate_weight_grad(whole := ctx.sums.total("product", *ctx.owners), gradient, x)
            if not ctx.sums.last:
                return for_x, None, None, *[None] * len(weights)
        else:
            whole = gradient.flatten(0, 1).T @ x.flatten(0, 1)
        parts = whole.unflatten(0, (groups, -1)).split([len(each) // groups for each in weights], 1)
        return for_x, None, None, *(part.flatten(0, 1) for part in parts)
