from typing import Any

import torch
from torch import Tensor

from primus_kernels._attention.tiling import dot_precision
from primus_kernels._kda import inputs_kernel, kernel, reference
from primus_kernels._runtime.checks import check_same_device, check_tensor
from primus_kernels._runtime.chips import chip_of, next_power_of_2
from primus_kernels._runtime.dispatch import Impl, use_triton, warn_of_wrong_matmuls
from primus_kernels._runtime.layout import contiguous
from primus_kernels._runtime.library import define_op
from primus_kernels._sequences.packing import check_packing, count_sequences, count_slots, guard_boundaries

_OP = "kimi_delta_attention"
_MAX_DIM = 128
# For each kernel: the channels that it takes at a time, its warps and its pipeline stages.
_PORTABLE = {
    "kda_inputs": (0, 8, 1),
    "kda_pairs": (32, 4, 1),
    "kda_operands": (64, 4, 1),
    "kda_scan": (32, 4, 1),
    "kda_scan_backward": (32, 4, 1),
    "kda_values_backward": (32, 4, 1),
    "kda_keys_backward": (32, 4, 1),
    "kda_inputs_backward": (0, 8, 1),
}
_HOPPER = _PORTABLE | {
    "kda_pairs": (64, 4, 1),
    "kda_operands": (128, 4, 1),
    "kda_scan": (64, 4, 3),
    "kda_scan_backward": (64, 4, 3),
    "kda_values_backward": (128, 4, 1),
    "kda_keys_backward": (32, 4, 2),
}
_SETTINGS = {"default": _PORTABLE, "sm_90": _HOPPER}


def kimi_delta_attention(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor, *,
    cu_seqlens: Tensor | None = None, impl: Impl = "auto",
) -> Tensor:  # fmt: skip
    """Kimi Delta Attention (KDA), with its gates and its L2 norms of q and k. For each head and token:

        S = exp(-exp(A_log) * softplus(a + dt_bias))[:, None] * S
        S += sigmoid(b) * outer(k, v - k @ S)
        out = q @ S / sqrt(key_dim)

    A decay may be of any strength. The backward keeps only the arguments, and gives the same bits every time.

    Args:
        q, k, a: [batch, length, heads, key_dim].
        v: [batch, length, heads, value_dim]. Both head sizes may be up to 128.
        b: [batch, length, heads].
        A_log: [heads].
        dt_bias: [heads, key_dim].
        cu_seqlens: [sequences + 1] offsets of the sequences packed into a batch of one row.
    """
    inputs = q, k, v, a, b, A_log, dt_bias, cu_seqlens
    _check(*inputs)
    return _forward_op(*inputs) if use_triton(_OP, impl, q) else reference.kimi_delta_attention(*inputs)


def _check(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor, cu_seqlens: Tensor | None
) -> None:  # fmt: skip
    check_tensor(_OP, "q", q, ("batch", "length", "heads", "key_dim"))
    check_tensor(_OP, "k", k, q.shape, (q.dtype,))
    check_tensor(_OP, "v", v, (*q.shape[:3], "value_dim"), (q.dtype,))
    if not (1 <= q.shape[3] <= _MAX_DIM and 1 <= v.shape[3] <= _MAX_DIM):
        raise ValueError(f"{_OP}: head sizes must be 1 to {_MAX_DIM}, not {q.shape[3]} and {v.shape[3]}")
    check_tensor(_OP, "a", a, q.shape)
    check_tensor(_OP, "b", b, q.shape[:3])
    check_tensor(_OP, "A_log", A_log, q.shape[2:3])
    check_tensor(_OP, "dt_bias", dt_bias, q.shape[2:])
    check_packing(_OP, cu_seqlens, q.shape[0])
    check_same_device(_OP, q=q, k=k, v=v, a=a, b=b, A_log=A_log, dt_bias=dt_bias, cu_seqlens=cu_seqlens)


class _Chunks:
    """All that needs no state, for every chunk and head at once. The backward works it out again."""

    def __init__(self, inputs: list[Tensor], cu_seqlens: Tensor | None) -> None:
        q, k, v, a, b, A_log, dt_bias = inputs
        (batch, length, heads, dim), chip, narrow = q.shape, chip_of(q), q.dtype != torch.float32
        tokens, block = self.tokens, self.block = (
            64 if narrow else 32,
            next_power_of_2(max(dim, v.shape[3], 16)),
        )
        self._like, self._settings = q, chip.select(_SETTINGS) if narrow else _PORTABLE
        self.count = count_slots(cu_seqlens, batch, length, tokens) * heads
        self.scans = count_sequences(cu_seqlens, batch) * heads
        self.terms = 1 + self.parts("kda_keys_backward")
        precision = dot_precision(chip, q.dtype)
        self._shared = {
            "cu_seqlens": contiguous(cu_seqlens), "sequences": count_sequences(cu_seqlens, batch), "length": length,
            "HEADS": heads, "KEY_DIM": dim, "VALUE_DIM": v.shape[3],
            "TOKENS": tokens, "BLOCK": block, "TERMS": self.terms,
            "LEVELS": tokens.bit_length() - 1, "PRECISION": precision,
            "FP32_PRECISION": "tf32" if narrow and chip.vendor == "nvidia" else precision,
        }  # fmt: skip
        queries, keys, from_start, to_end, erases, self.updates = (self.new(tokens, block) for _ in range(6))
        gates, self.betas = self.new(tokens, block, wide=True), self.new(tokens, wide=True)
        reads, self.overlaps, self.inverses = (self.new(tokens, tokens) for _ in range(3))
        self.inputs, self.scanned = (
            (queries, keys, gates, self.betas),
            (gates, reads, from_start, to_end, erases),
        )
        self.run(inputs_kernel.kda_inputs, q, k, a, b, A_log, dt_bias, *self.inputs)
        self.run(kernel.kda_pairs, *self.inputs, reads, self.overlaps, self.inverses)
        operands = from_start, to_end, erases, self.updates
        self.run(kernel.kda_operands, *self.inputs, self.inverses, v, *operands, split=True)

    def new(self, *shape: int, wide: bool = False) -> Tensor:
        return self._like.new_empty(self.count, *shape, dtype=torch.float32 if wide else None)

    def parts(self, name: str) -> int:
        return max(self.block // self._settings[name][0], 1)

    def run(self, function: Any, *tensors: Tensor | None, split: bool = False, scan: bool = False) -> None:
        """With `split` or `scan`, each part of the channels has a program of its own."""
        name = function.fn.__name__
        part, warps, stages = self._settings[name]
        known = self._shared | {"PART": min(part, self.block)}
        grid = self.scans if scan else self.count, self.parts(name) if split or scan else 1
        rest = {key: known[key] for key in function.arg_names[len(tensors) :]}
        function[grid](*tensors, **rest, num_warps=warps, num_stages=stages)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor, cu_seqlens: Tensor | None
) -> Tensor:  # fmt: skip
    warn_of_wrong_matmuls(q)
    guard_boundaries(contiguous(cu_seqlens), q.shape[1])
    chunks, out = (
        _Chunks([x.contiguous() for x in (q, k, v, a, b, A_log, dt_bias)], cu_seqlens),
        v.new_empty(v.shape),
    )
    chunks.run(kernel.kda_scan, *chunks.scanned, chunks.updates, out, None, None, scan=True)
    return out


def _backward(dout: Tensor, inputs: list[Tensor], cu_seqlens: Tensor | None) -> list[Tensor]:
    q, k, v, a, b, A_log, dt_bias = inputs = [x.contiguous() for x in inputs]
    chunks, dout = _Chunks(inputs, cu_seqlens), dout.contiguous()
    tokens, block, betas = chunks.tokens, chunks.block, chunks.betas
    states, dstates = (chunks.new(block, block) for _ in range(2))
    solved, dsolved, dscaled = (chunks.new(tokens, block) for _ in range(3))
    chunks.run(kernel.kda_scan, *chunks.scanned, chunks.updates, None, states, solved, scan=True)
    chunks.run(kernel.kda_scan_backward, *chunks.scanned, dout, dstates, dsolved, scan=True)
    dq, dk, dv, da, db = (x.new_empty(x.shape) for x in (q, k, v, a, b))
    dpairs, dbetas = (
        [chunks.new(tokens, tokens) for _ in range(2)],
        chunks.new(chunks.terms, tokens, wide=True),
    )
    chunks.run(
        kernel.kda_values_backward, v, dout, betas, chunks.overlaps, chunks.inverses, solved, dsolved, dscaled, dv,
        *dpairs, dbetas,
    )  # fmt: skip
    dinputs = (
        chunks.updates,
        dsolved,
        chunks.new(tokens, block, wide=True),
        dbetas,
    )  # the first two are free by now
    chunks.run(
        kernel.kda_keys_backward, *chunks.inputs, dout, states, dstates, solved, dscaled, *dpairs, *dinputs, split=True
    )  # fmt: skip
    sums = chunks.new(2, block, wide=True).zero_()
    chunks.run(
        inputs_kernel.kda_inputs_backward, q, k, a, A_log, dt_bias, betas, *dinputs, dq, dk, da, db, sums
    )
    dlog, dbias = torch.unflatten(sums, 0, (-1, len(A_log)))[..., : q.shape[3]].sum(0).unbind(1)
    # Always a copy: with one head it is a dense view at an offset, which torch.compile does not expect.
    dbias = dbias.to(dt_bias.dtype, copy=True, memory_format=torch.contiguous_format)
    return [dq, dk, dv, da, db, dlog.sum(1).to(A_log.dtype), dbias]


def _differentiate(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, cu_seqlens = ctx.saved_tensors
    return *_backward_op(dout, inputs, cu_seqlens), None


_backward_op = define_op(
    f"{_OP}_backward", _backward, lambda _, inputs, __: [x.new_empty(x.shape) for x in inputs]
)
_forward_op = define_op(
    _OP,
    _forward,
    lambda q, k, v, *_: v.new_empty(v.shape),
    backward=_differentiate,
    saves=slice(8),
    check=_check,
)
