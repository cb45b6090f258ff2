"""A process group, with collectives that have a backward. A group of one rank does nothing."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Group:
    def __init__(self, handle: Any = None) -> None:
        self.size: int = handle.size() if handle else 1
        self.rank: int = handle.rank() if handle else 0
        self.handle = handle if self.size > 1 else None

    def all_gather(self, x: Tensor) -> Tensor:
        """Along the first axis."""
        return _Collective.apply(x, self, True) if self.handle else x

    def reduce_scatter(self, x: Tensor) -> Tensor:
        return _Collective.apply(x, self, False) if self.handle else x

    def all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """So many rows go to each rank, and come from it."""
        return _AllToAll.apply(x, self, sent, received) if self.handle else x

    def all_reduce_(self, x: Tensor) -> None:
        if self.handle:
            dist.all_reduce(x, group=self.handle)


class _Collective(torch.autograd.Function):
    """An all-gather and a reduce-scatter are each other's backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, gathers: bool) -> Tensor:
        ctx.group, ctx.gathers = group, gathers
        return _run(x, group, gathers)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _run(grad, ctx.group, not ctx.gathers), None, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, sent: list[int], received: list[int]) -> Tensor:
        ctx.back = group, received, sent
        return _all_to_all(x, group, sent, received)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _all_to_all(grad, *ctx.back), None, None, None


def _all_to_all(x: Tensor, group: Group, sent: list[int], received: list[int]) -> Tensor:
    output = x.new_empty(sum(received), *x.shape[1:])
    dist.all_to_all_single(output, x.contiguous(), received, sent, group.handle)
    return _written(output)


def _run(x: Tensor, group: Group, gathers: bool) -> Tensor:
    output = x.new_empty(len(x) * group.size if gathers else len(x) // group.size, *x.shape[1:])
    collective = dist.all_gather_into_tensor if gathers else dist.reduce_scatter_tensor
    collective(output, x.contiguous(), group=group.handle)
    return _written(output)


def _written(output: Tensor) -> Tensor:
    # The compiler loses the gradient of an autograd function that returns a tensor which it has written to.
    return output.clone() if torch.compiler.is_compiling() else output
