"""Gradient accumulation in fp32, inside the GEMMs, over a step's micro-batches.

FSDP would take each micro-batch's gradient in bf16, and add it in a pass of its own.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

type Unfuse = Callable[[Tensor], Sequence[Tensor]]


class Accumulator:
    """Autograd gets no gradient for these weights until the last micro-batch."""

    def __init__(self) -> None:
        self.last = False
        self.open: dict[int, tuple[Tensor, Tensor]] = {}
        """For this step, each fused weight and its buffer."""

    def take(
        self, key: int, parts: Sequence[Tensor], fuse: Callable[[], Tensor], unfuse: Unfuse
    ) -> tuple[Tensor, Tensor]:
        if key not in self.open:
            for part in parts:
                part.grad_dtype = torch.float32  # autograd would otherwise round the sum
            with torch.no_grad():
                weight = fuse()
            self.open[key] = weight, torch.zeros_like(weight, dtype=torch.float32)
        return _HandOver.apply(self, key, unfuse, *parts), self.open[key][1]


class _HandOver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, accumulator: Accumulator, key: int, unfuse: Unfuse, *parts: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.accumulator, ctx.key, ctx.unfuse, ctx.count = accumulator, key, unfuse, len(parts)
        return accumulator.open[key][0].detach()

    @staticmethod
    def backward(ctx: Any, nothing: None) -> tuple[Tensor | None, ...]:
        # A tied embedding comes here twice. Autograd holds the buffer until the lookup has added to it too.
        closed = ctx.accumulator.open.pop(ctx.key, None) if ctx.accumulator.last else None
        return None, None, None, *(ctx.unfuse(closed[1]) if closed else [None] * ctx.count)
