"""Tensor-parallel linears whose collectives run beside their matmuls.

The sequence is multiplied one rank's part at a time, while the next part travels (collective matmul).
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from primus_kernels import accumulate_weight_grad
from primus_kernels.layers.groups import Group


class ColumnLinear(torch.autograd.Function):
    """`linear(all_gather(x), weight)`. It saves only this rank's part of `x`, and gathers it again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, buffer: Tensor | None, group: Group) -> Tensor:
        ctx.save_for_backward(x := x.contiguous(), weight)
        ctx.buffer, ctx.group = buffer, group
        return _gather_and_multiply(x, weight.T, group)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), group = ctx.saved_tensors, ctx.group
        whole, for_x = x.new_empty(len(grad), *x.shape[1:]), torch.empty_like(x)
        gathering = dist.all_gather_into_tensor(whole, x, group.handle, async_op=True)
        for_whole = grad @ weight
        gathering.wait()
        scattering = dist.reduce_scatter_tensor(for_x, for_whole, group=group.handle, async_op=True)
        for_weight = _weight_grad(ctx.buffer, grad, whole)
        scattering.wait()
        return for_x, for_weight, None, None


class RowLinear(torch.autograd.Function):
    """`reduce_scatter(linear(x, weight))`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, buffer: Tensor | None, group: Group) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.buffer, ctx.group = buffer, group
        parts = x.chunk(group.size)
        terms = x.new_empty(group.size, *parts[0].shape[:-1], len(weight))
        sending = [
            _shift(parts[(group.rank + step) % group.size] @ weight.T, terms[step], step, group)
            for step in range(1, group.size)
        ]
        _multiply(parts[group.rank], weight.T, terms[0])
        for work in sending:
            work.wait()
        return terms.sum(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), grad = ctx.saved_tensors, grad.contiguous()
        for_x, whole = _gather_and_multiply(grad, weight, ctx.group)
        whole.chunk(ctx.group.size)[ctx.group.rank].copy_(grad)
        return for_x, _weight_grad(ctx.buffer, whole, x), None, None


def _gather_and_multiply(x: Tensor, matrix: Tensor, group: Group) -> tuple[Tensor, Tensor]:
    """The product for the whole sequence, and that sequence with this rank's own part left unwritten."""
    whole = x.new_empty(group.size * len(x), *x.shape[1:])
    product = x.new_empty(*whole.shape[:-1], matrix.size(1))
    parts, products = whole.chunk(group.size), product.chunk(group.size)
    for step in range(group.size):
        source, last = (group.rank - step) % group.size, step == group.size - 1
        work = None if last else _shift(x, parts[source - 1], step + 1, group)
        _multiply(parts[source] if step else x, matrix, products[source])
        if work:
            work.wait()
    return product, whole


def _shift(leaving: Tensor, arriving: Tensor, step: int, group: Group) -> Any:
    """Send to the rank so many places on. Unlike a send and a receive, an all-to-all needs no ordering."""
    sent, received = (
        [len(leaving) * (rank == (group.rank + offset) % group.size) for rank in range(group.size)]
        for offset in (step, -step)
    )
    return dist.all_to_all_single(arriving, leaving, received, sent, group.handle, async_op=True)


def _multiply(x: Tensor, matrix: Tensor, into: Tensor) -> None:
    torch.mm(x.flatten(0, -2), matrix, out=into.flatten(0, -2))


def _weight_grad(buffer: Tensor | None, grad: Tensor, x: Tensor) -> Tensor | None:
    if buffer is None:
        return grad.flatten(0, -2).T @ x.flatten(0, -2)
    accumulate_weight_grad(buffer, grad, x)
    return None
