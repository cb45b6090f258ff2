import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from primus_kernels._gated_norm import kernel, reference
from primus_kernels._runtime.checks import check_dtype, check_same_device, check_tensor
from primus_kernels._runtime.chips import Chip, cdiv, chip_of, next_power_of_2
from primus_kernels._runtime.dispatch import Impl, use_triton
from primus_kernels._runtime.library import define_op
from primus_kernels._sequences.layout import aligned_strides, empty_gradient, unit_stride

_OP = "gated_rms_norm"
_MAX_GROUP = 65536  # a program holds a whole group


class _Settings(NamedTuple):
    tile: int  # narrow groups are taken several at a time, up to this many elements
    per_thread: int
    backward_per_thread: int
    backward_load: int  # elements that one processor works on at a time
    backward_stages: int


_SETTINGS = {"default": _Settings(2048, 16, 8, 4096, 1), "sm_90": _Settings(2048, 16, 8, 4096, 4)}


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    *,
    gate_first: bool,
    group_size: int | None = None,
    eps: float = 1e-6,
    impl: Impl = "auto",
) -> Tensor:
    """RMSNorm over each group of a token's channels, with a SiLU gate, computed in fp32.

    Args:
        x, gate: [batch, length, channels] or [batch, length, heads, dim], or either with length first.
            Slices and transposes are read in place, and the gradient of `x` comes in the order of `x`.
        weight: [channels], or [group_size] for one gain that all groups share.
        gate_first: `norm(x * silu(gate))` as in Mamba2, or else `norm(x) * silu(gate)` as in a gated delta
            net.
        group_size: how many neighbouring channels are normalized together: as many as `weight` has, unless
            given. Mamba2 with several groups must give it.

    Returns:
        A contiguous tensor in the dtype of `x`, with its first two dimensions and then all the channels.
    """
    if x.dim() not in (3, 4):
        raise ValueError(f"{_OP}: x must have 3 or 4 dimensions, not shape {list(x.shape)}")
    inputs = (x, gate, weight, weight.numel() if group_size is None else group_size, eps, gate_first)
    _check(*inputs)
    if use_triton(_OP, impl, x):
        return _forward_op(*inputs)
    return reference.gated_rms_norm(*inputs)


def _check(x: Tensor, gate: Tensor, weight: Tensor, group_size: int, *_: Any) -> None:
    check_dtype(_OP, "x", x)
    check_dtype(_OP, "weight", weight)
    check_tensor(_OP, "gate", gate, x.shape, (x.dtype,))
    check_same_device(_OP, x=x, gate=gate, weight=weight)
    channels = math.prod(x.shape[2:])
    if not 1 <= group_size <= min(channels, _MAX_GROUP) or channels % group_size:
        raise ValueError(
            f"{_OP}: group_size must divide the {channels} channels and be 1 to {_MAX_GROUP}, "
            f"not {group_size}. Its default is the size of weight."
        )
    if weight.dim() != 1 or (weight.shape[0] != channels and weight.shape[0] != group_size):
        shared = f", or [{group_size}] to serve every group" if group_size != channels else ""
        raise ValueError(f"{_OP}: weight must have shape [{channels}]{shared}, not {list(weight.shape)}")


class _Tiling(NamedTuple):
    rows: int
    block: int
    tiles: int  # of one token
    warps: int
    backward_warps: int
    walkers: int  # programs that share a tile's tokens going backward
    stages: int


@functools.cache
def _tiling(chip: Chip, groups: int, size: int, element_size: int) -> _Tiling:
    settings, block = chip.select(_SETTINGS), next_power_of_2(size)
    rows = min(max(settings.tile // block, 1), next_power_of_2(groups))
    tile, tiles = rows * block, cdiv(groups, rows)
    return _Tiling(
        rows,
        block,
        tiles,
        warps=chip.warps(tile, settings.per_thread),
        # With over 512 threads, each has too few registers.
        backward_warps=chip.warps(tile, max(settings.backward_per_thread, tile // 512)),
        walkers=max(chip.processors * max(settings.backward_load // max(tile, 512), 1) // tiles, 1),
        # Each stage keeps a tile of three tensors in shared memory.
        stages=settings.backward_stages if tile * element_size <= 16384 else 1,
    )


def _empty_output(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[1], math.prod(x.shape[2:]))


def _forward(
    x: Tensor, gate: Tensor, weight: Tensor, group_size: int, eps: float, gate_first: bool
) -> Tensor:
    x, gate = unit_stride(x.flatten(2)), unit_stride(gate.flatten(2))
    y = _empty_output(x)
    outer, inner, channels = x.shape
    tiling = _tiling(chip_of(x), channels // group_size, group_size, x.element_size())
    strides, align = aligned_strides(x, gate)
    kernel.gated_rms_norm_forward[(outer * inner * tiling.tiles,)](
        x, gate, weight.contiguous(), y, eps, inner, *strides, align, channels // group_size, group_size,
        weight.shape[0] != channels, gate_first, tiling.rows, tiling.block, num_warps=tiling.warps,
    )  # fmt: skip
    return y


def _backward(
    dy: Tensor, x: Tensor, gate: Tensor, weight: Tensor, group_size: int, eps: float, gate_first: bool
) -> tuple[Tensor, Tensor, Tensor]:
    dx, dgate = empty_gradient(x), x.new_empty(x.shape)
    x, gate, dy = unit_stride(x.flatten(2)), unit_stride(gate.flatten(2)), unit_stride(dy)
    (outer, inner, channels), gains = x.shape, weight.shape[0]
    tiling = _tiling(chip_of(x), channels // group_size, group_size, x.element_size())
    walkers = min(tiling.walkers, outer * inner)
    sums = x.new_empty(walkers * (channels // gains), gains, dtype=torch.float32)
    strides, align = aligned_strides(x, gate, dy, dx.flatten(2))
    kernel.gated_rms_norm_backward[(walkers * tiling.tiles,)](
        x, gate, weight.contiguous(), dy, dx, dgate, sums, eps, outer * inner, walkers, inner, *strides,
        align, channels // group_size, group_size, gains != channels, gate_first, tiling.rows, tiling.block,
        tiling.stages, num_warps=tiling.backward_warps,
    )  # fmt: skip
    return dx, dgate, sums.sum(0).to(weight.dtype)


def _fake_backward(dy: Tensor, x: Tensor, gate: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return empty_gradient(x), x.new_empty(x.shape), weight.new_empty(weight.shape)


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, gate, weight = ctx.saved_tensors
    return *_backward_op(dy, x, gate, weight, *ctx.options), None, None, None


_backward_op = define_op(f"{_OP}_backward", _backward, _fake_backward)
_forward_op = define_op(_OP, _forward, _empty_output, backward=_differentiate, saves=slice(3), check=_check)
