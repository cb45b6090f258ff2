"""An embedding whose backward touches only the rows that were read."""

from typing import Any

import torch
from torch import Tensor

from primus_kernels import accumulate_embedding_grad
from primus_kernels._runtime.dispatch import Impl


def look_up(ids: Tensor, table: Tensor, buffer: Tensor | None, impl: Impl) -> Tensor:
    """`table` and `buffer` are as `Host.with_buffer` gives them."""
    if buffer is None:  # looked up at each call, because a backend replaces it on a CPU
        return torch.nn.functional.embedding(ids, table)
    return _Lookup.apply(ids, table, buffer, impl)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor, buffer: Tensor, impl: Impl) -> Tensor:
        ctx.ids, ctx.buffer, ctx.impl = ids, buffer, impl
        return torch.nn.functional.embedding(ids, table)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        accumulate_embedding_grad(ctx.buffer, grad, ctx.ids, impl=ctx.impl)
        return None, None, None, None
