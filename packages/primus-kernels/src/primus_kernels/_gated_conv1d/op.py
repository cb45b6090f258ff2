from typing import Any

import torch
from torch import Tensor

from primus_kernels._gated_conv1d import kernel, reference
from primus_kernels._runtime.checks import check_same_device, check_tensor
from primus_kernels._runtime.chips import cdiv
from primus_kernels._runtime.dispatch import Impl, use_triton
from primus_kernels._runtime.layout import contiguous
from primus_kernels._runtime.library import define_op
from primus_kernels._sequences.packing import check_packing, count_sequences, count_slots, guard_boundaries

_OP = "gated_conv1d"
_TOKENS, _BLOCK, _MAX_WIDTH = 32, 64, 8


def gated_conv1d(
    projected: Tensor, weight: Tensor, *, cu_seqlens: Tensor | None = None, impl: Impl = "auto"
) -> Tensor:
    """Return `C * conv(B * x)`, with a causal depthwise convolution, computed in fp32.

    Args:
        projected: [length, batch, 3 * channels], whose last dimension is [B | C | x].
        weight: [channels, width], with a width of 1 to 8. The last tap multiplies the current token.
        cu_seqlens: [sequences + 1] offsets of the sequences packed into a batch of one row.
    """
    _check(projected, weight, cu_seqlens)
    function = _forward_op if use_triton(_OP, impl, projected) else reference.gated_conv1d
    return function(projected, weight, cu_seqlens)


def _check(projected: Tensor, weight: Tensor, cu_seqlens: Tensor | None) -> None:
    check_tensor(_OP, "weight", weight, ("channels", "width"))
    check_tensor(_OP, "projected", projected, ("length", "batch", 3 * weight.shape[0]))
    if not 1 <= weight.shape[1] <= _MAX_WIDTH:
        raise ValueError(f"{_OP}: the width must be 1 to {_MAX_WIDTH}, not {weight.shape[1]}")
    check_packing(_OP, cu_seqlens, projected.shape[1])
    check_same_device(_OP, projected=projected, weight=weight, cu_seqlens=cu_seqlens)


def _slots(projected: Tensor, cu_seqlens: Tensor | None) -> int:
    return count_slots(cu_seqlens, projected.shape[1], projected.shape[0], _TOKENS)


def _launch(
    function: Any, projected: Tensor, weight: Tensor, cu_seqlens: Tensor | None, *rest: Tensor
) -> None:
    length, batch, _ = projected.shape
    function[(_slots(projected, cu_seqlens), cdiv(len(weight), _BLOCK))](
        projected.contiguous(), weight.contiguous(), *rest, contiguous(cu_seqlens),
        count_sequences(cu_seqlens, batch), length, batch, *weight.shape, _TOKENS, _BLOCK,
    )  # fmt: skip


def _empty_output(projected: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return projected.new_empty(*projected.shape[:2], weight.shape[0])


def _forward(projected: Tensor, weight: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    guard_boundaries(contiguous(cu_seqlens), len(projected))
    y = _empty_output(projected, weight)
    _launch(kernel.gated_conv1d_forward, projected, weight, cu_seqlens, y)
    return y


def _backward(
    projected: Tensor, weight: Tensor, cu_seqlens: Tensor | None, dy: Tensor
) -> tuple[Tensor, Tensor]:
    dprojected = projected.new_empty(projected.shape)
    sums = weight.new_empty(_slots(projected, cu_seqlens), *weight.T.shape, dtype=torch.float32)
    _launch(kernel.gated_conv1d_backward, projected, weight, cu_seqlens, dy.contiguous(), dprojected, sums)
    return dprojected, sums.sum(0).T.contiguous().to(weight.dtype)


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    projected, weight, cu_seqlens = ctx.saved_tensors
    return *_backward_op(projected, weight, cu_seqlens, dy), None


_backward_op = define_op(
    f"{_OP}_backward", _backward, lambda *inputs: tuple(each.new_empty(each.shape) for each in inputs[:2])
)
_forward_op = define_op(_OP, _forward, _empty_output, backward=_differentiate, saves=slice(3), check=_check)
