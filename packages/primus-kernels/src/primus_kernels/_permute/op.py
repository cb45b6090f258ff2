from typing import Any, NamedTuple

from torch import Tensor

from primus_kernels._permute import kernel, reference
from primus_kernels._permute.plan import MoePlan
from primus_kernels._runtime.checks import (
    check_rows,
    check_same_device,
    check_tensor,
)
from primus_kernels._runtime.chips import cdiv, chip_of, next_power_of_2
from primus_kernels._runtime.dispatch import Impl, use_triton
from primus_kernels._runtime.layout import as_rows, contiguous, row_stride
from primus_kernels._runtime.library import define_op


class _Settings(NamedTuple):
    """The elements of a token's rows that a program holds at once, and how many each thread takes."""

    scatter: tuple[int, int]
    weighted_scatter: tuple[int, int]
    gather: tuple[int, int]


_SETTINGS = {"default": _Settings((16384, 64), (4096, 32), (8192, 64))}


def moe_permute(x: Tensor, plan: MoePlan, *, impl: Impl = "auto") -> Tensor:
    """Copy tokens [tokens, width] to their experts' rows, [plan.num_rows, width]. Other rows are zero."""
    _check("moe_permute", "x", x, plan.rows.shape[0], plan)
    if use_triton("moe_permute", impl, x):
        return _permute(x, plan.rows, plan.tokens_per_expert, plan.offsets, plan.num_rows)
    return reference.permute(x, plan.rows, plan.num_rows)


def moe_unpermute(y: Tensor, plan: MoePlan, probs: Tensor | None = None, *, impl: Impl = "auto") -> Tensor:
    """Sum each token's rows of `y` [plan.num_rows, width] in fp32, weighted by `probs` if given.

    `probs` has the shape of the plan's `routing`: [tokens, top_k], or [tokens, experts] for a mask.
    """
    op = "moe_unpermute"
    _check(op, "y", y, plan.num_rows, plan)
    if probs is not None:
        probs = plan.by_slot(op, probs)
    if use_triton(op, impl, y):
        return _unpermute(y, probs, plan.rows, plan.tokens_per_expert, plan.offsets)
    return reference.unpermute(y, plan.rows, probs)


def _check(op: str, name: str, tensor: Tensor, rows: int, plan: MoePlan) -> None:
    check_tensor(op, name, tensor, [rows, "width"])
    check_rows(op, name, tensor)
    check_same_device(op, **{name: tensor}, plan=plan.rows)


def _tiling(x: Tensor, rows: Tensor, tile: int, per_thread: int) -> dict[str, int]:
    top_k, width = rows.shape[1], x.shape[1]
    slots = next_power_of_2(top_k)
    block = min(next_power_of_2(width), max(tile // slots, 16))
    # No more threads than lie along a row, so that summing over the rows stays inside each thread.
    warps = chip_of(x).warps(block, max(per_thread // slots, 8))
    return {"TOP_K": top_k, "WIDTH": width, "SLOTS": slots, "BLOCK": block, "num_warps": warps}


def _scatter(
    x: Tensor, rows: Tensor, kept: Tensor, offsets: Tensor, num_rows: int, *weighting: Tensor | None
) -> Tensor:
    probs, y, dprobs = weighting
    x, output = as_rows(x), x.new_empty((num_rows, x.shape[1]))
    chip = chip_of(x)
    settings = chip.select(_SETTINGS)
    tiling = _tiling(x, rows, *(settings.scatter if probs is None else settings.weighted_scatter))
    num_tokens, num_experts = x.shape[0], offsets.shape[0]
    kernel.scatter_tokens[(max(num_tokens, num_experts, chip.processors),)](
        x, output, rows.contiguous(), kept.contiguous(), offsets.contiguous(), probs, y, dprobs,
        x.stride(0), row_stride(y), num_tokens, num_rows, num_experts, **tiling,
    )  # fmt: skip
    return output


def _launch_permute(x: Tensor, rows: Tensor, kept: Tensor, offsets: Tensor, num_rows: int) -> Tensor:
    return _scatter(x, rows, kept, offsets, num_rows, None, None, None)


def _launch_unpermute(y: Tensor, probs: Tensor | None, rows: Tensor, kept: Tensor, offsets: Tensor) -> Tensor:
    """`kept` and `offsets` are here for the backward."""
    y, output = as_rows(y), y.new_empty((rows.shape[0], y.shape[1]))
    tiling = _tiling(y, rows, *chip_of(y).select(_SETTINGS).gather)
    kernel.gather_tokens[(rows.shape[0] * cdiv(y.shape[1], tiling["BLOCK"]),)](
        y, output, rows.contiguous(), contiguous(probs), y.stride(0), y.shape[0], **tiling
    )  # fmt: skip
    return output


def _launch_weighted_backward(
    grad: Tensor, y: Tensor, probs: Tensor, rows: Tensor, kept: Tensor, offsets: Tensor
) -> tuple[Tensor, Tensor]:
    dprobs = probs.new_empty(probs.shape)
    return _scatter(grad, rows, kept, offsets, y.shape[0], probs.contiguous(), as_rows(y), dprobs), dprobs


def _permute_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _unpermute(grad, None, *ctx.saved_tensors), *[None] * 4


def _save_unpermute(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    y, probs, *plan = inputs
    ctx.save_for_backward(None if probs is None else y, probs, *plan)
    ctx.num_rows = y.shape[0]


def _unpermute_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    y, probs, rows, kept, offsets = ctx.saved_tensors
    if probs is None:
        return _permute(grad, rows, kept, offsets, ctx.num_rows), *[None] * 4
    return *_weighted_backward(grad, y, probs, rows, kept, offsets), *[None] * 3


_permute = define_op(
    "moe_permute",
    _launch_permute,
    lambda x, *rest: x.new_empty((rest[-1], x.shape[1])),
    backward=_permute_backward,
    saves=slice(1, 4),
)
_unpermute = define_op(
    "moe_unpermute",
    _launch_unpermute,
    lambda y, probs, rows, *_: y.new_empty((rows.shape[0], y.shape[1])),
    backward=_unpermute_backward,
    setup_context=_save_unpermute,
)
_weighted_backward = define_op(
    "moe_unpermute_backward",
    _launch_weighted_backward,
    lambda grad, y, probs, *_: (y.new_empty(y.shape), probs.new_empty(probs.shape)),
)
