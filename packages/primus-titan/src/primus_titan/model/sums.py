"""Weight gradients that add up in fp32, inside their own products, over a step's micro-batches.

FSDP would take each micro-batch's gradient in bf16, and add it in a pass of its own.
"""

from typing import Any

import torch
from torch import Tensor, nn

from primus_kernels import accumulate_embedding_grad
from primus_titan.model.shards import Impl


class Sums:
    """One for a model. Autograd gets no gradient for these weights until the last micro-batch."""

    def __init__(self) -> None:
        self.last = False
        self.joined: dict[int, Tensor] = {}
        """This step's joined weights, by the identity of their first part."""
        self._totals: dict[tuple[str, int], Tensor] = {}

    def total(self, use: str, *weights: Tensor) -> Tensor:
        """What to add the gradient of these weights to, one above the other. The last micro-batch takes it away."""
        key = use, id(weights[0])
        if key not in self._totals:
            shape = sum(map(len, weights)), weights[0].size(1)
            self._totals[key] = weights[0].new_zeros(shape, dtype=torch.float32)
        return self._totals.pop(key) if self.last else self._totals[key]


def expect_fp32(*weights: Tensor) -> None:
    """Autograd would otherwise round the sums, and FSDP wants all of a layer's gradients in one dtype."""
    for weight in weights:
        weight.grad_dtype = torch.float32


class SummedEmbedding(nn.Embedding):
    impl: Impl
    sums: Sums

    def forward(self, ids: Tensor) -> Any:
        expect_fp32(self.weight)
        return _Lookup.apply(ids, self.weight, self.sums, self.impl)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, sums: Sums, impl: Impl) -> Tensor:
        ctx.ids, ctx.weight, ctx.sums, ctx.impl = ids, weight, sums, impl
        return nn.functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        total = ctx.sums.total("lookup", ctx.weight)
        accumulate_embedding_grad(total, gradient, ctx.ids, impl=ctx.impl)
        return None, total if ctx.sums.last else None, None, None
