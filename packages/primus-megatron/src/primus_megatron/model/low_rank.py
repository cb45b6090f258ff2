"""The arithmetic of an adapter: `x W' + scale * dropout(x) A' B'`, with `W` frozen."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor
from torch.nn.functional import dropout, grouped_mm, linear, pad

if TYPE_CHECKING:
    from primus_megatron.model.lora import Adapters

_ALIGNMENT = 8  # of a grouped matmul's widths


def project(x: Tensor, weight: Any) -> Tensor:
    """A linear layer on a bare weight, with its adapter if it has one."""
    return weight.adapter(x, weight) if hasattr(weight, "adapter") else linear(x, weight)


class LowRank:
    """The adapters of all the projections that one weight holds, applied together."""

    def __init__(
        self,
        settings: "Adapters",
        parts: Sequence[tuple[Tensor, Tensor] | int],
        order: Tensor | None,
        columns: slice,
    ) -> None:
        """A part is A and B, or the number of rows that have no adapter. `order` and `columns` pick this rank's."""
        self._settings, self._parts, self._order, self._columns = settings, parts, order, columns
        self.frozen_product: Callable[..., Tensor] | None = None
        """The layer's own, where that is no plain matmul, as in FP8."""

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        settings, rows = self._settings, x.reshape(-1, x.size(-1))
        downs = [part[0] for part in self._parts if not isinstance(part, int)]
        ups = [x.new_empty(part, 0) if isinstance(part, int) else part[1] for part in self._parts]
        down = torch.cat(downs) if downs[1:] else downs[0]
        up = torch.block_diag(*ups) if ups[1:] else ups[0]
        if self._order is not None:
            up = up.index_select(0, self._order)
        dropped = dropout(rows, settings.dropout) if settings.dropout and settings.training else None
        down = down[:, self._columns]
        if self.frozen_product:
            whole = {"bias": None, "allreduce_dgrad": False, "sequence_parallel": False, "tp_group": None}
            inner = linear(rows if dropped is None else dropped, down)
            output = self.frozen_product(input=rows, weight=weight, **whole).addmm(
                inner, up.T, alpha=settings.scale
            )
        else:
            output = _Adapted.apply(rows, dropped, weight, down, up, settings.scale)
        return output.view(*x.shape[:-1], -1)

    def parallel_linear(
        self, *, input: Tensor, weight: Tensor, bias: Tensor | None, sequence_parallel: bool, tp_group: Any,
        **unused: Any,
    ) -> Tensor:  # fmt: skip
        """Stands in for the product inside Megatron's column- and row-parallel layers."""
        if sequence_parallel:
            input = gather_from_sequence_parallel_region(input, group=tp_group)
        output = self(input, weight)
        return output if bias is None else output + bias


class _Adapted(torch.autograd.Function):
    """The large product adds into the small one's result, both ways, so no pass is spent on the sum."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dropped: Tensor | None, weight: Tensor, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        read = x if dropped is None else dropped
        inner = (read @ down.T).mul_(scale)
        ctx.save_for_backward(read, weight, down, up, inner)
        ctx.scale, ctx.dropped = scale, dropped is not None
        return (inner @ up.T).addmm_(x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        read, weight, down, up, inner = ctx.saved_tensors
        for_inner = (grad @ up).mul_(ctx.scale)
        for_read = for_inner @ down
        for_inputs = (grad @ weight, for_read) if ctx.dropped else (for_read.addmm_(grad, weight), None)
        return *for_inputs, None, for_inner.T @ read, grad.T @ inner, None


class GroupedLowRank:
    """An adapter for each of this rank's experts."""

    def __init__(self, settings: "Adapters", down: Tensor, up: Tensor) -> None:
        self._settings, self._down, self._up = settings, down, up

    def change(self, rows: Tensor, offsets: Tensor) -> Tensor:
        settings, spare = self._settings, -self._up.size(2) % _ALIGNMENT
        down, up = pad(self._down, (0, 0, 0, spare)), pad(self._up, (0, spare))
        rows = dropout(rows, settings.dropout, settings.training)
        return grouped_linear(grouped_linear(rows, down, offsets) * settings.scale, up, offsets)


def grouped_linear(rows: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    # With no rows, the first expert's weights still keep the result attached to every parameter.
    return grouped_mm(rows, weight.mT, offs=offsets) if len(rows) else rows @ weight[0].T
