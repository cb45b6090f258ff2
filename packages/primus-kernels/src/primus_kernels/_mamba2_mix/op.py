from typing import Any

import torch
from torch import Tensor

from primus_kernels._causal_conv1d.op import BACKWARD_WALK, FORWARD_WALK, Walk, check_filter
from primus_kernels._mamba2_mix import kernel, reference
from primus_kernels._recurrence.op import MAX_DIM, recur
from primus_kernels._runtime.checks import check_same_device, check_tensor
from primus_kernels._runtime.chips import cdiv, chip_of, next_power_of_2
from primus_kernels._runtime.dispatch import Impl, use_triton
from primus_kernels._runtime.layout import contiguous
from primus_kernels._runtime.library import define_op, quick_apply
from primus_kernels._sequences.layout import aligned_strides, empty_gradient, unit_stride
from primus_kernels._sequences.mixer_weights import count_heads, count_sums, fake_backward, split_sums
from primus_kernels._sequences.packing import check_packing, count_sequences, count_slots, guard_boundaries

_OP = "mamba2_mix"


def mamba2_mix(
    zxbcdt: Tensor,
    conv_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    D: Tensor | None = None,
    *,
    head_dim: int,
    state_dim: int,
    groups: int = 1,
    conv_bias: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    impl: Impl = "auto",
) -> tuple[Tensor, Tensor]:
    """`causal_conv1d`, the step's softplus and `mamba2_scan`, straight from a Mamba2 input projection.

    The projection's gradient is written in one piece, where the separate ops need two concatenations.

    Args:
        zxbcdt: [batch, length, channels], the channels being z and x (`heads * head_dim` each), B and C
            (`groups * state_dim` each), then dt (`heads`). A sequence-first tensor is read in place as
            `zxbcdt.transpose(0, 1)`.
        conv_weight: [channels of x, B and C, width], with a width of 1 to 4.
        A_log, dt_bias, D: [heads]. The scan takes `A = -exp(A_log)` and steps of `softplus(dt + dt_bias)`.
        conv_bias: [channels of x, B and C].
        cu_seqlens: [sequences + 1] offsets of the sequences packed into a batch of one row.

    Returns:
        `(y, gate)` for `gated_rms_norm`, both [batch, length, heads, head_dim]. gate is a view of z.
    """
    inputs = (zxbcdt, conv_weight, conv_bias, A_log, dt_bias, cu_seqlens, head_dim, groups, state_dim)
    _check(*inputs)
    check_tensor(_OP, "D", D, A_log.shape)
    check_same_device(_OP, zxbcdt=zxbcdt, D=D)
    fused = use_triton(_OP, impl, zxbcdt)
    use_triton("causal_conv1d", impl, zxbcdt)  # its walk runs here too, so `choices` names it
    C, B, x, g, dt, gate = (_with_gate if fused else reference.scan_inputs)(*inputs)
    return recur("mamba2_scan", impl, C, B, x, g, dt, D, cu_seqlens, scale=1.0, delta=False), gate


def _check(
    p: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    A_log: Tensor,
    dt_bias: Tensor,
    cu_seqlens: Tensor | None,
    head_dim: int,
    groups: int,
    state_dim: int,
) -> None:
    heads = count_heads(_OP, A_log, dt_bias)
    for name, size in (("head_dim", head_dim), ("state_dim", state_dim)):
        if not 1 <= size <= MAX_DIM:
            raise ValueError(f"{_OP}: {name} must be 1 to {MAX_DIM}, not {size}")
    if not 1 <= groups <= heads or heads % groups:
        raise ValueError(f"{_OP}: A_log has {heads} heads, which is not a multiple of groups={groups}")
    convolved = heads * head_dim + 2 * groups * state_dim
    check_tensor(_OP, "zxbcdt", p, ("batch", "length", heads * head_dim + convolved + heads))
    check_filter(_OP, "conv_", weight, bias, convolved)
    check_packing(_OP, cu_seqlens, p.shape[0])
    check_same_device(
        _OP, zxbcdt=p, conv_weight=weight, conv_bias=bias, A_log=A_log, dt_bias=dt_bias, cu_seqlens=cu_seqlens
    )


def _launch(
    function: Any,
    walk: Walk,
    tensors: tuple[Tensor | None, ...],
    strided: tuple[Tensor, ...],
    cu_seqlens: Tensor | None,
    heads: int,
    weight: Tensor,
) -> None:
    (batch, length, channels), (convolved, width) = strided[0].shape, weight.shape
    inner = channels - convolved - heads
    states = (convolved - inner) // 2
    blocks = 2 * cdiv(states, walk.block) + cdiv(inner, walk.block) + 1
    strides, align = aligned_strides(*strided)
    function[(count_slots(cu_seqlens, batch, length, walk.chunk) * blocks,)](
        *tensors, cu_seqlens, count_sequences(cu_seqlens, batch), length, *strides, align,
        heads, inner, states, width, walk.chunk, walk.block, next_power_of_2(heads), walk.stages,
        num_warps=chip_of(weight).warps(walk.block, walk.per_thread),
    )  # fmt: skip


def _empty_outputs(
    p: Tensor, heads: int, head_dim: int, groups: int, state_dim: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    batch, length, _ = p.shape
    C, B = p.new_empty(batch, length, groups, state_dim), p.new_empty(batch, length, groups, state_dim)
    g = p.new_empty(batch, length, heads, dtype=torch.float32)
    return C, B, p.new_empty(batch, length, heads, head_dim), g, torch.empty_like(g)


def _forward(
    p: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    A_log: Tensor,
    dt_bias: Tensor,
    cu_seqlens: Tensor | None,
    head_dim: int,
    groups: int,
    state_dim: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    p, cu_seqlens, heads = unit_stride(p), contiguous(cu_seqlens), A_log.shape[0]
    guard_boundaries(cu_seqlens, p.shape[1])
    outputs = _empty_outputs(p, heads, head_dim, groups, state_dim)
    tensors = (p, *map(contiguous, (weight, bias, A_log, dt_bias)), *outputs)
    walk = chip_of(p).select(FORWARD_WALK)
    _launch(kernel.mamba2_inputs_forward, walk, tensors, (p,), cu_seqlens, heads, weight)
    return outputs


def _backward(
    p: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    A_log: Tensor,
    dt_bias: Tensor,
    cu_seqlens: Tensor | None,
    grads: list[Tensor],
) -> tuple[Tensor, Tensor]:
    dp, walk, cu_seqlens = empty_gradient(p), chip_of(p).select(BACKWARD_WALK), contiguous(cu_seqlens)
    p, dz = unit_stride(p), unit_stride(grads[5].flatten(2))
    slots = count_slots(cu_seqlens, p.shape[0], p.shape[1], walk.chunk)
    sums = p.new_empty(slots, count_sums(weight, A_log), dtype=torch.float32)
    tensors = (p, *map(contiguous, (weight, bias, A_log, dt_bias, *grads[:5])), dz, dp, sums)
    _launch(kernel.mamba2_inputs_backward, walk, tensors, (p, dz, dp), cu_seqlens, A_log.shape[0], weight)
    return dp, sums.sum(0)


def _fake_forward(p: Tensor, weight: Tensor, bias: Tensor | None, A_log: Tensor, *rest: Any) -> Any:
    return _empty_outputs(p, A_log.shape[0], *rest[2:])


_forward_op = define_op("mamba2_inputs", _forward, _fake_forward, check=_check)
_backward_op = define_op("mamba2_inputs_backward", _backward, fake_backward)


class _WithGate(torch.autograd.Function):
    """Adds the gate, a view that a library op may not return, so that its gradient joins the others'."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*inputs[:6])
        C, B, x, g, dt = _forward_op(*inputs)
        return C, B, x, g, dt, inputs[0].narrow(2, 0, x.shape[2] * x.shape[3]).view(x.shape)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        p, weight, bias, A_log, dt_bias, cu_seqlens = ctx.saved_tensors
        dp, sums = _backward_op(p, weight, bias, A_log, dt_bias, cu_seqlens, list(grads))
        return dp, *split_sums(sums, weight, bias, A_log, dt_bias), None, None, None, None


_with_gate = quick_apply(_WithGate)
