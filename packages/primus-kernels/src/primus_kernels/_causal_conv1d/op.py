from dataclasses import dataclass
from typing import Any

import torch

from primus_kernels._causal_conv1d import kernel, reference
from primus_kernels._runtime.checks import (
    check_rows,
    check_same_device,
    check_tensor,
)
from primus_kernels._runtime.chips import cdiv, chip_of
from primus_kernels._runtime.dispatch import Impl, use_triton
from primus_kernels._runtime.layout import contiguous
from primus_kernels._runtime.library import define_op
from primus_kernels._sequences.layout import aligned_strides, empty_gradient, unit_stride
from primus_kernels._sequences.packing import check_packing, count_sequences, count_slots, guard_boundaries

_OP = "causal_conv1d"
_MAX_WIDTH: int = kernel.TAPS.value


@dataclass(frozen=True)
class Walk:
    """How a program streams: `chunk` tokens of `block` channels, loading `stages - 1` tokens ahead."""

    chunk: int
    block: int
    per_thread: int
    stages: int


FORWARD_WALK = {"nvidia": Walk(32, 256, 8, 4), "default": Walk(32, 512, 8, 1)}
BACKWARD_WALK = {"nvidia": Walk(64, 128, 4, 4), "default": Walk(64, 256, 4, 1)}


def causal_conv1d(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    cu_seqlens: torch.Tensor | None = None,
    impl: Impl = "auto",
) -> torch.Tensor:
    """Causal depthwise convolution along the sequence, followed by SiLU.

    Args:
        x: [batch, length, channels]. Slices and transposes of a larger tensor are read in place.
        weight: [channels, width], with a width of 1 to 4. The last tap multiplies the current token.
        bias: [channels].
        cu_seqlens: [sequences + 1] offsets of the sequences packed into a batch of one row.

    Returns:
        A contiguous tensor with the shape and dtype of `x`.
    """
    _check(x, weight, bias, cu_seqlens)
    if use_triton(_OP, impl, x):
        return _forward_op(x, weight, bias, cu_seqlens)
    return reference.convolve(x, weight, bias, cu_seqlens).to(x.dtype).contiguous()


def check_filter(
    op: str, prefix: str, weight: torch.Tensor, bias: torch.Tensor | None, channels: int
) -> None:
    check_tensor(op, f"{prefix}weight", weight, (channels, "width"))
    if not 1 <= weight.shape[1] <= _MAX_WIDTH:
        raise ValueError(
            f"{op}: {prefix}weight must have a width of 1 to {_MAX_WIDTH}, not {weight.shape[1]}"
        )
    check_tensor(op, f"{prefix}bias", bias, (channels,))


def _check(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, cu_seqlens: torch.Tensor | None
) -> None:
    check_tensor(_OP, "x", x, ("batch", "length", "channels"))
    check_rows(_OP, "x", x)
    check_filter(_OP, "", weight, bias, x.shape[2])
    check_packing(_OP, cu_seqlens, x.shape[0])
    check_same_device(_OP, x=x, weight=weight, bias=bias, cu_seqlens=cu_seqlens)


def _forward(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, cu_seqlens: torch.Tensor | None
) -> torch.Tensor:
    (batch, length, channels), chip = x.shape, chip_of(x)
    x, cu_seqlens, walk = unit_stride(x), contiguous(cu_seqlens), chip.select(FORWARD_WALK)
    guard_boundaries(cu_seqlens, length)
    y = x.new_empty(x.shape)
    strides, align = aligned_strides(x)
    grid = (count_slots(cu_seqlens, batch, length, walk.chunk) * cdiv(channels, walk.block),)
    kernel.causal_conv1d_forward[grid](
        x, weight.contiguous(), contiguous(bias), y, cu_seqlens, count_sequences(cu_seqlens, batch), length,
        *strides, align, channels, weight.shape[1], walk.chunk, walk.block, walk.stages,
        num_warps=chip.warps(walk.block, walk.per_thread),
    )  # fmt: skip
    return y


def _backward(
    dy: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    cu_seqlens: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    (batch, length, channels), width, chip = x.shape, weight.shape[1], chip_of(x)
    dx, walk = empty_gradient(x), chip.select(BACKWARD_WALK)
    x, dy = unit_stride(x), unit_stride(dy)
    slots = count_slots(cu_seqlens, batch, length, walk.chunk)
    sums = x.new_empty(slots, width + 1, channels, dtype=torch.float32)
    strides, align = aligned_strides(x, dy, dx)
    kernel.causal_conv1d_backward[(slots * cdiv(channels, walk.block),)](
        x, weight.contiguous(), contiguous(bias), dy, dx, sums, contiguous(cu_seqlens),
        count_sequences(cu_seqlens, batch), length, *strides, align, channels, width,
        walk.chunk, walk.block, walk.stages, num_warps=chip.warps(walk.block, walk.per_thread),
    )  # fmt: skip
    return dx, sums.sum(0)


def _fake_backward(
    dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, *_: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    return empty_gradient(x), x.new_empty(weight.shape[1] + 1, x.shape[2], dtype=torch.float32)


def _differentiate(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    x, weight, bias, cu_seqlens = ctx.saved_tensors
    dx, sums = _backward_op(dy, x, weight, bias, cu_seqlens)
    return dx, sums[:-1].t(), None if bias is None else sums[-1], None


_backward_op = define_op(f"{_OP}_backward", _backward, _fake_backward)
_forward_op = define_op(_OP, _forward, backward=_differentiate, saves=slice(4), check=_check)
