"""The two samples of a pair open with the same prompt, for which a token-wise block need run only once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from primus_kernels.layers.micro_batch import Repeats, pick


def without_repeats(block: Callable[[Tensor], Tensor], repeats: Repeats, x: Tensor) -> Tensor:
    """`block(x)`, but for the padding. The first copy of a token gets the gradient of both."""
    output: Tensor = _Repeat.apply(block(pick(x, repeats.distinct)), repeats)
    return output


class _Repeat(torch.autograd.Function):
    """No token has more than two copies, so the backward needs no atomics."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, repeats: Repeats) -> Tensor:
        ctx.repeats = repeats
        return rows.index_select(0, repeats.source)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        distinct, source, copies = ctx.repeats
        total, originals = grad.index_select(0, distinct), source.index_select(0, copies)
        return total.index_copy_(
            0, originals, total.index_select(0, originals) + grad.index_select(0, copies)
        ), None
