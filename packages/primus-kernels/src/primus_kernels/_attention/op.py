import math
from typing import Any

import torch

from primus_kernels._attention import hopper, kernel, reference
from primus_kernels._attention.tiling import Tiling, dot_precision, tilings
from primus_kernels._runtime.checks import check_same_device, check_shape, check_tensor
from primus_kernels._runtime.chips import chip_at, chip_of, next_power_of_2
from primus_kernels._runtime.dispatch import Impl, use_triton, warn_of_wrong_matmuls
from primus_kernels._runtime.layout import contiguous
from primus_kernels._runtime.library import define_op
from primus_kernels._sequences.layout import aligned_strides, unit_stride
from primus_kernels._sequences.packing import check_packing, count_sequences, count_slots, guard_boundaries

_OP = "attention"
_MAX_HEAD_DIM = 256
_MOST_HEADS_IN_A_TILE = 8


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
    softcap: float | None = None,
    cu_seqlens: torch.Tensor | None = None,
    max_seqlen: int | None = None,
    sequence_first: bool = False,
    impl: Impl = "auto",
) -> torch.Tensor:
    """Causal attention whose kernel needs memory linear in length, and gives the same bits every time.

    Args:
        q: [batch, queries, heads, key_dim]. Transposes and slices are read in place, as for k and v.
        k: [batch, keys, key_heads, key_dim]. Each serves `heads // key_heads` neighbouring heads. With more
            keys than queries, the queries are the last tokens of the sequence.
        v: [batch, keys, key_heads, value_dim]. Both head sizes may be up to 256.
        scale: multiplies the logits; `key_dim ** -0.5` unless given.
        window: how many keys a query sees, its own included, like transformers' `sliding_window`.
        sinks: [heads], a logit for each head that joins the softmax and has no value.
        softcap: replaces each scaled logit x by `softcap * tanh(x / softcap)`.
        cu_seqlens: [sequences + 1] offsets of the sequences packed into a batch of one row.
        max_seqlen: a length that no packed sequence exceeds. It speeds up Hopper's backward pass for heads
            wider than 128.
        sequence_first: q, k, v and the result have their first two axes swapped, as Megatron keeps them.

    Returns:
        [batch, queries, heads, value_dim], contiguous.
    """
    if sequence_first:
        for name, x in (("q", q), ("k", k), ("v", v)):
            check_shape(_OP, name, x, ("tokens", "batch", "heads", "dim"))
        q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)
    _check(q, k, v, sinks, cu_seqlens, scale, window, softcap, max_seqlen)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    if use_triton(_OP, impl, q):
        return _forward_op(q, k, v, sinks, cu_seqlens, scale, window, softcap, max_seqlen, sequence_first)[0]
    out = reference.attention(q, k, v, sinks, cu_seqlens, scale, window, softcap)
    return _swapped(out, sequence_first).contiguous()


def has_hopper_attention(q: torch.Tensor, v: torch.Tensor) -> bool:
    """Whether `attention` runs its Hopper kernel on these heads, given no `softcap`."""
    answer: bool = _has_hopper_kernel(q.device, q.dtype, q.shape[-1], v.shape[-1])
    return answer


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_hopper_kernel(device: torch.device, dtype: torch.dtype, key_dim: int, value_dim: int) -> bool:
    return hopper.has_kernel(chip_at(device), dtype, key_dim, value_dim)


def _swapped(x: torch.Tensor, swap: bool) -> torch.Tensor:
    return x.transpose(0, 1) if swap else x


def _check(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    sinks: torch.Tensor | None,
    cu_seqlens: torch.Tensor | None,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    max_seqlen: int | None,
) -> None:
    check_tensor(_OP, "q", q, ("batch", "queries", "heads", "key_dim"))
    batch, queries, heads, key_dim = q.shape
    check_tensor(_OP, "k", k, (batch, "keys", "key_heads", key_dim), (q.dtype,))
    check_tensor(_OP, "v", v, (*k.shape[:3], "value_dim"), (q.dtype,))
    keys, key_heads, value_dim = v.shape[1:]
    if heads == 0 or key_heads == 0 or heads % key_heads:
        raise ValueError(f"{_OP}: the {heads} heads of q are not a multiple of k's {key_heads}")
    if not (1 <= key_dim <= _MAX_HEAD_DIM and 1 <= value_dim <= _MAX_HEAD_DIM):
        raise ValueError(f"{_OP}: head sizes must be 1 to {_MAX_HEAD_DIM}, not {key_dim} and {value_dim}")
    if keys < queries:
        raise ValueError(f"{_OP}: each query needs its own key, but there are {queries} and {keys}")
    if cu_seqlens is not None and keys != queries:
        raise ValueError(f"{_OP}: packed sequences need as many queries as keys, not {queries} and {keys}")
    if cu_seqlens is None and max_seqlen is not None:
        raise ValueError(f"{_OP}: max_seqlen is for packed sequences, and needs cu_seqlens")
    for name, value in {
        "scale": scale,
        "window": window,
        "softcap": softcap,
        "max_seqlen": max_seqlen,
    }.items():
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{_OP}: {name} must be positive and finite, or None, not {value}")
    check_tensor(_OP, "sinks", sinks, (heads,))
    check_packing(_OP, cu_seqlens, batch)
    check_same_device(_OP, q=q, k=k, v=v, sinks=sinks, cu_seqlens=cu_seqlens)


class _Call:
    """What the three Triton kernels have in common."""

    def __init__(
        self,
        qkv: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
        cu_seqlens: torch.Tensor | None,
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> None:
        q, k, v = self.qkv = [unit_stride(x) for x in qkv]
        (batch, queries, heads, key_dim), (keys, key_heads, value_dim) = q.shape, v.shape[1:]
        key_block, value_block = max(next_power_of_2(key_dim), 16), max(next_power_of_2(value_dim), 16)
        strides, align = aligned_strides(q, k, v)
        self.cu_seqlens = contiguous(cu_seqlens)
        self.tilings = tilings(chip_of(q), q.dtype, max(key_block, value_block), window)
        # Offsets within a tile are 32 bits wide.
        near = q.stride(2) * _MOST_HEADS_IN_A_TILE < 2**30
        self.pack = math.gcd(heads // key_heads, _MOST_HEADS_IN_A_TILE) if near else 1
        self.arguments = (
            scale, softcap, self.cu_seqlens, count_sequences(cu_seqlens, batch), queries, keys - queries,
            None if window is None else min(window, keys), *strides, align, heads, heads // key_heads,
            key_dim, value_dim, key_block, value_block, self.pack,
        )  # fmt: skip

    def launch(
        self, function: Any, tiling: Tiling, *tensors: torch.Tensor | None, by_keys: bool = False
    ) -> None:
        (q, k, _), tokens = self.qkv, tiling.queries // self.pack
        if by_keys:
            programs = count_slots(self.cu_seqlens, len(k), k.shape[1], tiling.keys) * k.shape[2]
        else:
            programs = count_slots(self.cu_seqlens, len(q), q.shape[1], tokens) * q.shape[2] // self.pack
        function[(programs,)](
            *self.qkv, *tensors, *self.arguments, tokens, tiling.keys,
            dot_precision(chip_of(q), q.dtype), num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip


def _empty_outputs(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *options: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    (batch, queries, heads), sequence_first = q.shape[:3], options[-1]
    out = q.new_empty(*_swapped(q, sequence_first).shape[:3], v.shape[3])
    return out, q.new_empty(batch, heads, queries, dtype=torch.float32)


def _forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    sinks: torch.Tensor | None,
    cu_seqlens: torch.Tensor | None,
    scale: float,
    window: int | None,
    softcap: float | None,
    max_seqlen: int | None,
    sequence_first: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    _check(q, k, v, sinks, cu_seqlens, scale, window, softcap, max_seqlen)
    warn_of_wrong_matmuls(q)
    guard_boundaries(contiguous(cu_seqlens), q.shape[1], max_seqlen)
    if hopper.takes(q, v, window, softcap):
        out, lse = _empty_outputs(q, k, v, sequence_first)
        hopper.Call((q, k, v), cu_seqlens, scale, window).forward(sinks, _swapped(out, sequence_first), lse)
        return out, lse
    call, (out, lse) = _Call((q, k, v), cu_seqlens, scale, window, softcap), _empty_outputs(q, k, v, False)
    call.launch(kernel.attention_forward, call.tilings.forward, contiguous(sinks), out, lse)
    return _swapped(out, sequence_first).contiguous(), lse


def _empty_gradients(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, lse: torch.Tensor, *_: Any
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), lse.new_empty(*lse.shape, 2)


def _backward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    lse: torch.Tensor,
    out: torch.Tensor,
    dout: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
    scale: float,
    window: int | None,
    softcap: float | None,
    max_seqlen: int | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    dq, dk, dv, statistics = _empty_gradients(q, k, v, lse)
    if hopper.takes(q, v, window, softcap):
        launcher = hopper.Call((q, k, v), cu_seqlens, scale, window, max_seqlen)
        launcher.backward(out, dout, lse, dq, dk, dv, statistics)
        return dq, dk, dv, statistics
    call = _Call((q, k, v), cu_seqlens, scale, window, softcap)
    out, dout = out.contiguous(), dout.contiguous()
    call.launch(kernel.attention_backward_queries, call.tilings.queries, out, dout, lse, statistics, dq)
    call.launch(kernel.attention_backward_keys, call.tilings.keys, dout, statistics, dk, dv, by_keys=True)
    return dq, dk, dv, statistics


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.options, ctx.sequence_first = inputs[5:9], inputs[9]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, dout: torch.Tensor, _: Any) -> tuple[torch.Tensor | None, ...]:
    q, k, v, sinks, cu_seqlens, out, lse = ctx.saved_tensors
    out, dout = _swapped(out, ctx.sequence_first), _swapped(dout, ctx.sequence_first)
    dq, dk, dv, statistics = _backward_op(q, k, v, lse, out, dout, cu_seqlens, *ctx.options)
    dsinks = None
    if sinks is not None:
        dsinks = -(torch.exp2(sinks.float()[:, None] / math.log(2) - lse) * statistics[..., 1]).sum((0, 2))
    return dq, dk, dv, dsinks, *[None] * 6


_backward_op = define_op(f"{_OP}_backward", _backward, _empty_gradients)
_forward_op = define_op(_OP, _forward, _empty_outputs, backward=_differentiate, setup_context=_save)
