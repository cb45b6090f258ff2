"""A whole MoE block on Hopper: the GEMMs gather their tokens, and the router's weights scale the activation.

The gradient of such a weight is then a sum over the FFN's width, so the experts' outputs are not saved.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from primus_kernels._experts import gemms, hopper, kernel
from primus_kernels._experts.gemms import clear_unused_rows, operand
from primus_kernels._experts.hopper import Rows
from primus_kernels._fp8.cast import cast_weight
from primus_kernels._permute.op import moe_unpermute
from primus_kernels._permute.plan import MoePlan
from primus_kernels._runtime.chips import cdiv
from primus_kernels._runtime.library import define_op, quick_apply


class _Routing(NamedTuple):
    offsets: Tensor
    tokens: Tensor
    """Of each row, or -1."""
    factors: Tensor
    """The router's weight of each row."""


def _empty_rows(rows: Tensor, probs: Tensor, num_rows: int) -> tuple[Tensor, Tensor]:
    return rows.new_full((num_rows,), -1), rows.new_zeros(num_rows, dtype=torch.float32)


def _launch_describe(rows: Tensor, probs: Tensor, num_rows: int) -> tuple[Tensor, Tensor]:
    described = _empty_rows(rows, probs, num_rows)
    kernel.describe_rows[(cdiv(rows.numel(), 512),)](
        rows.contiguous(), probs.contiguous(), *described, rows.numel(), rows.shape[1], 512
    )
    return described


def _empty_gated(
    x: Tensor, weight: Tensor, offsets: Tensor, tokens: Tensor, *_: Any
) -> tuple[Tensor, Tensor]:
    return x.new_empty(len(tokens), weight.shape[1]), x.new_empty(len(tokens), weight.shape[1] // 2)


def _launch_gated(
    x: Tensor, weight: Tensor, offsets: Tensor, tokens: Tensor, factors: Tensor
) -> tuple[Tensor, Tensor]:
    gate_up, activation = _empty_gated(x, weight, offsets, tokens)
    hopper.gated_gemm(gate_up, activation, Rows(operand(x), tokens, factors), operand(weight), offsets)
    return clear_unused_rows(gate_up, offsets), clear_unused_rows(activation, offsets)


def _empty_gradients(dy: Tensor, weight: Tensor, gate_up: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    columns = hopper.dfactor_columns(weight.shape[2])
    return gate_up.new_empty(gate_up.shape), dy.new_zeros(len(gate_up), columns, dtype=torch.float32)


def _launch_gradients(
    dy: Tensor, weight: Tensor, gate_up: Tensor, offsets: Tensor, tokens: Tensor, factors: Tensor
) -> tuple[Tensor, Tensor]:
    dgate_up, dfactors = _empty_gradients(dy, weight, gate_up)
    rows = Rows(operand(dy), tokens, factors)
    hopper.gated_gradient(dgate_up, dfactors, rows, operand(weight), operand(gate_up), offsets)
    return clear_unused_rows(dgate_up, offsets), dfactors


def _empty_rounded(
    x: Tensor, factors: Tensor | None, upstream: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The rows in FP8, their scales, the rows before rounding and the factors' gradient, as far as there are any."""
    count, width = len(x), x.shape[1] // 2 if factors is not None and upstream is None else x.shape[1]
    return (
        x.new_empty(count, width, dtype=torch.uint8),
        x.new_empty(count, dtype=torch.float32),
        x.new_empty(0 if factors is None else count, width),
        x.new_empty(0 if upstream is None else count, 1, dtype=torch.float32),
    )


def _launch_round(
    x: Tensor, factors: Tensor | None, upstream: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rounded, scales, result, dfactors = _empty_rounded(x, factors, upstream)
    kernel.round_rows[(cdiv(len(x), 4),)](
        x.contiguous(), factors, upstream, None if factors is None else result, None if upstream is None else dfactors,
        rounded.view(torch.float8_e4m3fn), scales, len(x), x.shape[1] // (1 + (factors is not None)), 4, 256,
    )  # fmt: skip
    return rounded, scales, result, dfactors


def _empty_scaled(
    x: Tensor, scales: Tensor, weight: Tensor, weight_scale: Tensor, offsets: Tensor, tokens: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    return x.new_empty(Rows(x, tokens).total, weight.shape[1], dtype=dtype)


def _launch_scaled(
    x: Tensor, scales: Tensor, weight: Tensor, weight_scale: Tensor, offsets: Tensor, tokens: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    y = _empty_scaled(x, scales, weight, weight_scale, offsets, tokens, dtype)
    hopper.scaled_gemm(y, Rows(x, tokens, scales), weight, weight_scale, offsets)
    return clear_unused_rows(y, offsets)


_describe = define_op("moe_describe_rows", _launch_describe, _empty_rows)
_gated = define_op("gathered_gated_gemm", _launch_gated, _empty_gated)
_gradients = define_op("gathered_gated_gemm_backward", _launch_gradients, _empty_gradients)
_round = define_op("fp8_round_rows", _launch_round, _empty_rounded)
_scaled = define_op("fp8_grouped_gemm", _launch_scaled, _empty_scaled)


class Bf16:
    """The four GEMMs that are not the weights' gradients, in 16 bits."""

    def forward(
        self, x: Tensor, up: Tensor, down: Tensor, routing: _Routing
    ) -> tuple[Tensor, Tensor, Tensor]:
        """[gate | up], the activation, and the rows of the output."""
        gate_up, activation = _gated(x, up, *routing)
        return gate_up, activation, gemms.gemm(activation, down, routing.offsets, True)

    def backward(
        self, dy: Tensor, gate_up: Tensor, up: Tensor, down: Tensor, routing: _Routing
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of [gate | up], of the factors and of the input's rows."""
        dgate_up, dfactors = _gradients(dy, down, gate_up, *routing)
        return dgate_up, dfactors, gemms.gemm(dgate_up, up, routing.offsets, False)


class Fp8:
    """The same in FP8. A row's scale needs the whole row, so SwiGLU runs in the pass that rounds it."""

    def __init__(self, cache: dict[Any, Any] | None) -> None:
        self._cache = cache

    def forward(
        self, x: Tensor, up: Tensor, down: Tensor, routing: _Routing
    ) -> tuple[Tensor, Tensor, Tensor]:
        gate_up = self._gemm(_round(x, None, None), up, routing.offsets, routing.tokens, transpose=True)
        inner = _round(gate_up, routing.factors, None)
        return gate_up, inner[2], self._gemm(inner, down, routing.offsets, None, transpose=True)

    def backward(
        self, dy: Tensor, gate_up: Tensor, up: Tensor, down: Tensor, routing: _Routing
    ) -> tuple[Tensor, Tensor, Tensor]:
        upstream = self._gemm(_round(dy, None, None), down, routing.offsets, routing.tokens, transpose=False)
        inner = _round(gate_up, routing.factors, upstream)
        return inner[2], inner[3], self._gemm(inner, up, routing.offsets, None, transpose=False)

    def _gemm(
        self,
        x: tuple[Tensor, ...],
        weight: Tensor,
        offsets: Tensor,
        tokens: Tensor | None,
        *,
        transpose: bool,
    ) -> Tensor:
        rounded = cast_weight([weight.flatten(0, 1)], True, self._cache, rows=transpose)
        if transpose:
            stack = rounded.rows.view(torch.uint8).view(weight.shape)
        else:
            stack = rounded.columns.view(torch.uint8).view(-1, *weight.shape[:2]).transpose(0, 1)
        return _scaled(x[0], x[1], stack, rounded.scale, offsets, tokens, weight.dtype)


class _Routed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, probs: Tensor, up: Tensor, down: Tensor, up_total: Tensor | None,
        down_total: Tensor | None, plan: MoePlan, steps: Bf16 | Fp8,
    ) -> Tensor:  # fmt: skip
        routing = _Routing(plan.offsets.contiguous(), *_describe(plan.rows, probs, plan.num_rows))
        gate_up, activation, rows = steps.forward(x, up, down, routing)
        # Each matmul's input serves only its weight's gradient.
        inputs = x if ctx.needs_input_grad[2] else None, activation if ctx.needs_input_grad[3] else None
        ctx.save_for_backward(*inputs, gate_up, up, down, *routing)
        ctx.totals, ctx.plan, ctx.steps, ctx.dtype = (up_total, down_total), plan, steps, probs.dtype
        return moe_unpermute(rows, plan, impl="triton")

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, activation, gate_up, up, down, *saved = ctx.saved_tensors
        routing, rows, dy = _Routing(*saved), ctx.plan.rows, dy.contiguous()
        ddown = gemms.weight_gradient(ctx.totals[1], dy, activation, routing.offsets, routing.tokens, None)
        dgate_up, dfactors, drows = ctx.steps.backward(dy, gate_up, up, down, routing)
        dx = moe_unpermute(drows, ctx.plan, impl="triton")
        dup = gemms.weight_gradient(ctx.totals[0], dgate_up, x, routing.offsets, None, routing.tokens)
        dprobs = torch.where(rows >= 0, dfactors.sum(1)[rows.clamp(0, len(dfactors) - 1)], 0).to(ctx.dtype)
        return dx, dprobs, dup, ddown, None, None, None, None


routed = quick_apply(_Routed)
