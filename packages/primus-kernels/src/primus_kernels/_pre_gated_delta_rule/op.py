from typing import Any

import torch

from primus_kernels._causal_conv1d.op import Walk, check_filter
from primus_kernels._pre_gated_delta_rule import kernel, reference
from primus_kernels._runtime.checks import check_same_device, check_tensor
from primus_kernels._runtime.chips import cdiv, chip_of, next_power_of_2
from primus_kernels._runtime.dispatch import Impl, use_triton
from primus_kernels._runtime.layout import contiguous
from primus_kernels._runtime.library import define_op, quick_apply
from primus_kernels._sequences.layout import aligned_strides, empty_gradient, unit_stride
from primus_kernels._sequences.mixer_weights import count_heads, count_sums, fake_backward, split_sums
from primus_kernels._sequences.packing import check_packing, count_sequences, count_slots, guard_boundaries

_OP = "pre_gated_delta_rule"
_FORWARD = {"nvidia": Walk(16, 512, 8, 6), "default": Walk(32, 512, 8, 1)}
_BACKWARD = {"nvidia": Walk(128, 128, 4, 4), "default": Walk(128, 256, 4, 1)}

_Outputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


def pre_gated_delta_rule(
    qkvzba: torch.Tensor,
    conv_weight: torch.Tensor,
    A_log: torch.Tensor,
    dt_bias: torch.Tensor,
    *,
    key_heads: int,
    key_dim: int,
    value_dim: int,
    conv_bias: torch.Tensor | None = None,
    cu_seqlens: torch.Tensor | None = None,
    impl: Impl = "auto",
) -> _Outputs:
    """Turn the input projection of a gated delta net into the inputs of `gated_delta_rule`.

    q, k and v pass through a causal depthwise convolution and SiLU. q and k are then L2-normalized by head
    and repeated up to the number of value heads, which is the length of `A_log`.

    Args:
        qkvzba: [batch, length, channels], the channels being q and k (`key_heads * key_dim` each), v and z
            (`heads * value_dim` each), then b and a (`heads` each). A sequence-first tensor is read in place
            as `qkvzba.transpose(0, 1)`.
        conv_weight: [channels of q, k and v, width], with a width of 1 to 4.
        A_log, dt_bias: [heads].
        conv_bias: [channels of q, k and v].
        cu_seqlens: [sequences + 1] offsets of the sequences packed into a batch of one row.

    Returns:
        `(q, k, v, gate, beta, g)`. q and k are [batch, length, heads, key_dim]; v and gate are
        [batch, length, heads, value_dim], and gate is a view of z. `beta = sigmoid(b)` and
        `g = -exp(A_log) * softplus(a + dt_bias)` are [batch, length, heads], in fp32.
    """
    inputs = (qkvzba, conv_weight, conv_bias, A_log, dt_bias, cu_seqlens, key_heads, key_dim, value_dim)
    _check(*inputs)
    if use_triton(_OP, impl, qkvzba):
        outputs: _Outputs = _with_gate(*inputs)
        return outputs
    return reference.pre_gated_delta_rule(*inputs)


def _check(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    A_log: torch.Tensor,
    dt_bias: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
    key_heads: int,
    key_dim: int,
    value_dim: int,
) -> None:
    heads = count_heads(_OP, A_log, dt_bias)
    for name, size in (("key_heads", key_heads), ("key_dim", key_dim), ("value_dim", value_dim)):
        if size < 1:
            raise ValueError(f"{_OP}: {name} must be positive, not {size}")
    if heads == 0 or heads % key_heads:
        raise ValueError(f"{_OP}: A_log has {heads} heads, which is not a multiple of key_heads={key_heads}")
    convolved = 2 * key_heads * key_dim + heads * value_dim
    check_tensor(_OP, "qkvzba", x, ("batch", "length", convolved + heads * value_dim + 2 * heads))
    check_filter(_OP, "conv_", weight, bias, convolved)
    check_packing(_OP, cu_seqlens, x.shape[0])
    check_same_device(
        _OP, qkvzba=x, conv_weight=weight, conv_bias=bias, A_log=A_log, dt_bias=dt_bias, cu_seqlens=cu_seqlens
    )


def _launch(
    function: Any,
    walk: Walk,
    tensors: tuple[torch.Tensor | None, ...],
    strided: tuple[torch.Tensor, ...],
    cu_seqlens: torch.Tensor | None,
    key_heads: int,
    shape: tuple[int, int, int, int],
) -> None:
    """`shape` is the number of value heads, their key and value dimensions, and the filter's width."""
    (batch, length, _), (heads, key_dim, value_dim, width) = strided[0].shape, shape
    key_block = next_power_of_2(key_dim)
    block = max(walk.block, key_block)
    blocks = 2 * cdiv(key_heads, block // key_block) + cdiv(heads * value_dim, block) + 1
    strides, align = aligned_strides(*strided)
    function[(count_slots(cu_seqlens, batch, length, walk.chunk) * blocks,)](
        *tensors, cu_seqlens, count_sequences(cu_seqlens, batch), length, *strides, align,
        key_heads, key_dim, heads, heads * value_dim, width, walk.chunk, block, key_block,
        next_power_of_2(heads), walk.stages, num_warps=chip_of(strided[0]).warps(block, walk.per_thread),
    )  # fmt: skip


def _empty_outputs(
    x: torch.Tensor, heads: int, key_dim: int, value_dim: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    shape = (x.shape[0], x.shape[1], heads)
    q, k, v = x.new_empty(*shape, key_dim), x.new_empty(*shape, key_dim), x.new_empty(*shape, value_dim)
    return q, k, v, x.new_empty(shape, dtype=torch.float32), x.new_empty(shape, dtype=torch.float32)


def _forward(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    A_log: torch.Tensor,
    dt_bias: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
    key_heads: int,
    key_dim: int,
    value_dim: int,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    x, cu_seqlens, heads = unit_stride(x), contiguous(cu_seqlens), A_log.shape[0]
    guard_boundaries(cu_seqlens, x.shape[1])
    outputs = _empty_outputs(x, heads, key_dim, value_dim)
    tensors = (x, *map(contiguous, (weight, bias, A_log, dt_bias)), *outputs)
    shape, walk = (heads, key_dim, value_dim, weight.shape[1]), chip_of(x).select(_FORWARD)
    _launch(kernel.pre_gated_delta_rule_forward, walk, tensors, (x,), cu_seqlens, key_heads, shape)
    return outputs


def _backward(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    A_log: torch.Tensor,
    dt_bias: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
    key_heads: int,
    grads: list[torch.Tensor],
) -> tuple[torch.Tensor, torch.Tensor]:
    dq, dk, dv, dz, dbeta, dg = grads
    dx, walk, cu_seqlens = empty_gradient(x), chip_of(x).select(_BACKWARD), contiguous(cu_seqlens)
    x, dz = unit_stride(x), unit_stride(dz.flatten(2))
    slots = count_slots(cu_seqlens, x.shape[0], x.shape[1], walk.chunk)
    sums = x.new_empty(slots, count_sums(weight, A_log), dtype=torch.float32)
    dense = map(contiguous, (weight, bias, A_log, dt_bias, dq, dk, dv))
    tensors = (x, *dense, dz, dbeta.contiguous(), dg.contiguous(), dx, sums)
    shape = (A_log.shape[0], dq.shape[3], dv.shape[3], weight.shape[1])
    _launch(kernel.pre_gated_delta_rule_backward, walk, tensors, (x, dz, dx), cu_seqlens, key_heads, shape)
    return dx, sums.sum(0)


def _fake_forward(x: torch.Tensor, *inputs: Any) -> tuple[torch.Tensor, ...]:
    _, _, A_log, _, _, _, key_dim, value_dim = inputs
    return _empty_outputs(x, A_log.shape[0], key_dim, value_dim)


_backward_op = define_op(f"{_OP}_backward", _backward, fake_backward)
_forward_op = define_op(_OP, _forward, _fake_forward, check=_check)


class _WithGate(torch.autograd.Function):
    """Adds the gate, a view that a library op may not return.

    Sliced off outside, its gradient would be padded with zeros and added to the op's: more traffic than the
    whole backward kernel has.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> _Outputs:
        ctx.save_for_backward(*inputs[:6])
        ctx.key_heads = inputs[6]
        q, k, v, beta, g = _forward_op(*inputs)
        x, weight = inputs[:2]
        gate = x.narrow(2, weight.shape[0], v.shape[2] * v.shape[3]).view(v.shape)
        return q, k, v, gate, beta, g

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, bias, A_log, dt_bias, cu_seqlens = ctx.saved_tensors
        dx, sums = _backward_op(x, weight, bias, A_log, dt_bias, cu_seqlens, ctx.key_heads, list(grads))
        return dx, *split_sums(sums, weight, bias, A_log, dt_bias), None, None, None, None


_with_gate = quick_apply(_WithGate)
