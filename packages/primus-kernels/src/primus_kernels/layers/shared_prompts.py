"""The two samples of a pair open with the same prompt, for which token-wise work need be done only once.

Within a stage the residual stream then has only the distinct tokens, and no padding. The first copy of a token gets
the gradient of both.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from primus_kernels.layers.micro_batch import Repeats, pick


def distinct(x: Tensor, repeats: Repeats | None) -> Tensor:
    return pick(x, repeats.distinct) if repeats and len(x) == len(repeats.source) else x


def repeated(x: Tensor, repeats: Repeats | None) -> Tensor:
    """The whole row again. The padding gets any token's values."""
    return _Repeat.apply(x, repeats) if repeats and len(x) < len(repeats.source) else x


def on_whole_row(block: Callable[[Tensor], Tensor], repeats: Repeats | None) -> Callable[[Tensor], Tensor]:
    return (lambda x: distinct(block(repeated(x, repeats)), repeats)) if repeats else block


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
