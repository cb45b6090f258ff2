"""A recurrent mixer's heads, split over the tensor ranks and then the context ranks. Each scans the whole row."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu

from primus_kernels.layers.context import HeadExchange, head_shares
from primus_kernels.layers.host import Getter, Host, Scope

Sections = Sequence[tuple[int, int]]
"""Runs of channels, each as its heads and their width. Keys may have fewer heads than there are ranks."""


class HeadSplit:
    def __init__(self, host: Host) -> None:
        self._tensor, self._context = host.tensor, host.context
        self._exchange = HeadExchange(host.context, host.context.size)
        self.ranks = host.tensor.size * host.context.size
        self._rank = host.tensor.rank * host.context.size + host.context.rank

    def own(self, heads: int) -> int:
        """How many of so many heads this rank has."""
        return heads // math.gcd(heads, self.ranks)

    def parameter(self, scope: Scope, name: str, sections: Sections, *rest: int) -> Getter:
        """This rank's rows of a tensor that is small enough to be stored whole."""
        rows = sum(map(math.prod, sections))
        whole = scope.parameter(name, rows, *rest)
        if self.ranks == 1:
            return whole
        own = _shares(torch.arange(rows, device="cpu"), sections, self.ranks)[self._rank].numpy()
        runs = [
            slice(int(run[0]), int(run[-1]) + 1)
            for run in np.split(own, np.flatnonzero(np.diff(own) != 1) + 1)
        ]

        def part() -> Tensor:
            stored = whole()
            return torch.cat([stored[run] for run in runs]) if runs[1:] else stored[runs[0]]

        return part

    def to_heads(self, projected: Tensor, sections: Sections) -> Tensor:
        """From a column-parallel projection, whose ranks split each section evenly, to this rank's heads."""
        tensor = self._tensor
        if any(heads % tensor.size for heads, _ in sections):
            parts = projected.split([heads * width // tensor.size for heads, width in sections], -1)
            projected = torch.cat(list(map(self._whole_heads, parts, sections)), -1)
        if self._context.size == 1:
            return projected
        sections = [(heads // math.gcd(heads, tensor.size), width) for heads, width in sections]
        return self._exchange.to_heads(_shares(projected, sections, self._context.size))

    def to_tokens(self, mixed: Tensor) -> Tensor:
        return self._exchange.to_tokens(mixed) if self._context.size > 1 else mixed

    def own_groups(self, part: Tensor, groups: int) -> Tensor:
        """From this rank's even part of all groups' channels, to [..., its groups, width] in a storage of its own."""
        whole = self._all_channels(part).unflatten(-1, (groups, -1))
        return head_shares(whole, self.ranks)[self._rank].clone(memory_format=torch.contiguous_format)

    def gated_norm(self, x: Tensor, gate: Tensor, *, weight: Tensor, groups: int, eps: float) -> Tensor:
        """`gated_rms_norm` with the gate first, for groups whose channels lie on several ranks."""

        def group_mean(values: Tensor) -> Tensor:
            own = values.unflatten(-1, (self.own(groups), -1)).mean(-1)
            means = self._all_channels(own).unflatten(-1, (groups, -1)).mean(-1, keepdim=True)
            return head_shares(means, self.ranks)[self._rank]

        normed: Tensor = _GatedNorm.apply(x.flatten(2), gate.flatten(2), weight, group_mean, eps)
        return normed

    def _all_channels(self, part: Tensor) -> Tensor:
        return self._tensor.all_gather(self._context.all_gather(part[None])).movedim(0, -2).flatten(-2)

    def _whole_heads(self, part: Tensor, section: tuple[int, int]) -> Tensor:
        tensor = self._tensor
        if section[0] % tensor.size == 0:
            return part
        whole = tensor.all_gather(part[None]).movedim(0, -2).flatten(-2)
        return _shares(whole, [section], tensor.size)[tensor.rank]


def _shares(x: Tensor, sections: Sections, ways: int) -> Tensor:
    """From [..., channels] to [ways, ..., a share of each section]."""
    parts = zip(x.split([heads * width for heads, width in sections], -1), sections, strict=True)
    return torch.cat([head_shares(part.unflatten(-1, shape), ways).flatten(-2) for part, shape in parts], -1)


def _scaled(x: Tensor, factors: Tensor) -> Tensor:
    return (x.unflatten(-1, (factors.size(-2), -1)) * factors).flatten(-2)


class _GatedNorm(torch.autograd.Function):
    """Autograd would keep four of its steps in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, group_mean: Any, eps: float) -> Tensor:
        gated = x * silu(gate.float())
        inverse = (group_mean(gated.square()) + eps).rsqrt()
        ctx.save_for_backward(x, gate, weight, inverse)
        ctx.group_mean = group_mean
        # The compiler loses the gradient if the last op returns its input, as `to` would in fp32.
        return (_scaled(gated, inverse) * weight).to(
            x.dtype, copy=True, memory_format=torch.contiguous_format
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, weight, inverse = ctx.saved_tensors
        activated = silu(gate.float())
        normed, for_normed = _scaled(x * activated, inverse), grad * weight.float()
        for_gated = _scaled(for_normed - _scaled(normed, ctx.group_mean(for_normed * normed)), inverse)
        for_gate = torch.ops.aten.silu_backward(for_gated * x, gate.float())
        for_weight = (grad * normed).sum((0, 1)).to(weight.dtype) if ctx.needs_input_grad[2] else None
        return (for_gated * activated).to(x.dtype), for_gate.to(gate.dtype), for_weight, None, None
