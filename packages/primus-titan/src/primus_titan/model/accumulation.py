"""Gradient accumulation in fp32, inside the GEMMs, over a step's micro-batches.

FSDP would take each micro-batch's gradient in bf16, and add it in a pass of its own.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement

type Unfuse = Callable[[Tensor], Sequence[Tensor]]


class Accumulator:
    """Autograd gets no gradient for these weights until the last micro-batch."""

    def __init__(self) -> None:
        self.last = False
        self.open: dict[int, tuple[Tensor, Tensor]] = {}
        """For this step, each fused weight and its buffer."""
        self._parts: dict[int, tuple[Sequence[Tensor], Unfuse]] = {}

    def take(
        self, key: int, parts: Sequence[Tensor], fuse: Callable[[], Tensor], unfuse: Unfuse
    ) -> tuple[Tensor, Tensor]:
        if key not in self.open:
            for part in parts:
                part.grad_dtype = torch.float32  # autograd would otherwise round the sum
            with torch.no_grad():
                weight = fuse()
            self.open[key] = weight, torch.zeros_like(weight, dtype=torch.float32)
            self._parts[key] = parts, unfuse
        return _HandOver.apply(self, key, unfuse, *parts), self.open[key][1]

    def hand_over(self, key: int) -> None:
        """Give the weights their gradients after the backward passes, and so after what those deferred."""
        parts, unfuse = self._parts.pop(key)
        for part, total in zip(parts, unfuse(self.open.pop(key)[1]), strict=True):
            if isinstance(part, DTensor):
                total = DTensor.from_local(
                    total.contiguous(),
                    part.device_mesh,
                    gradient_placements(part),
                    shape=part.shape,
                    stride=part.stride(),
                )
            part.grad = (
                total if part.grad is None else part.grad + total
            )  # two projections may share a weight


def gradient_placements(weight: DTensor) -> list[Placement]:
    """Each rank finds only its own term of a replicated tensor's gradient."""
    return [Partial() if each.is_replicate() else each for each in weight.placements]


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
