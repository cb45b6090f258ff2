"""The library op behind `gated_delta_rule` and `mamba2_scan`.

Only the per-chunk matrices are kept for the backward pass. It replays the scan to get the states back, which
would otherwise hold three times as much memory in every layer.
"""

from typing import Any

import torch

from primus_kernels._recurrence import kernel, reference
from primus_kernels._recurrence.tiling import Tiling, chunk_size, tilings
from primus_kernels._runtime.checks import check_same_device, check_tensor
from primus_kernels._runtime.chips import cdiv, chip_of
from primus_kernels._runtime.dispatch import Impl, use_triton, warn_of_wrong_matmuls
from primus_kernels._runtime.layout import contiguous
from primus_kernels._runtime.library import define_op
from primus_kernels._sequences.packing import check_packing, count_sequences, count_slots, guard_boundaries

MAX_DIM = 256  # the kernels hold whole rows of the state


def recur(
    op: str,
    impl: Impl,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    skip: torch.Tensor | None,
    cu_seqlens: torch.Tensor | None,
    scale: float,
    delta: bool,
) -> torch.Tensor:
    if use_triton(op, impl, v):
        return _forward_op(q, k, v, g, beta, skip, cu_seqlens, scale, delta)[0]
    return reference.recur(q, k, v, g, beta, skip, cu_seqlens, scale, delta)


def check_inputs(
    op: str,
    vectors: dict[str, torch.Tensor],
    by_token: dict[str, torch.Tensor],
    by_head: dict[str, torch.Tensor | None],
    cu_seqlens: torch.Tensor | None,
) -> None:
    """`vectors` holds the queries, keys and values, under the names that the caller knows them by."""
    (q_name, q), (k_name, k), (v_name, v) = vectors.items()
    check_tensor(op, v_name, v, ("batch", "length", "heads", "dim"))
    batch, length, heads, value_dim = v.shape
    check_tensor(op, k_name, k, (batch, length, "groups", "dim"), (v.dtype,))
    check_tensor(op, q_name, q, k.shape, (v.dtype,))
    if heads == 0 or k.shape[2] == 0 or heads % k.shape[2]:
        raise ValueError(f"{op}: the {heads} heads of {v_name} are not a multiple of {k_name}'s {k.shape[2]}")
    for name, dim in ((k_name, k.shape[3]), (v_name, value_dim)):
        if not 1 <= dim <= MAX_DIM:
            raise ValueError(f"{op}: {name} must have a last dimension of 1 to {MAX_DIM}, not {dim}")
    for name, tensor in (by_token | by_head).items():
        check_tensor(op, name, tensor, (batch, length, heads) if name in by_token else (heads,))
    check_packing(op, cu_seqlens, batch)
    check_same_device(op, **vectors, **by_token, **by_head, cu_seqlens=cu_seqlens)


def _check(*inputs: Any) -> None:
    q, k, v, g, beta, skip, cu_seqlens, _, _ = inputs
    check_inputs("recurrence", {"q": q, "k": k, "v": v}, {"g": g, "beta": beta}, {"skip": skip}, cu_seqlens)


def _by_token(x: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Return `x` with evenly spaced tokens, and that spacing. A slice of channels needs no copy."""
    (batch, length, heads, dim), (row, step, head, unit) = x.shape, x.stride()
    if length > 1 and unit == 1 and (heads == 1 or head == dim) and (batch == 1 or row == length * step):
        return x, step
    return x.contiguous(), heads * dim


def _constants(k: torch.Tensor, v: torch.Tensor, delta: bool) -> dict[str, Any]:
    return {
        "HEADS": v.shape[2],
        "GROUP": v.shape[2] // k.shape[2],
        "KEY_DIM": k.shape[3],
        "DELTA": delta,
        "CHUNK": chunk_size(v.dtype),
    }


def _scan(
    function: Any, tiling: Tiling, v: torch.Tensor, sequences: int, *args: Any, **constants: Any
) -> None:
    heads, value_dim = v.shape[2:]
    function[(sequences * heads * cdiv(value_dim, tiling.value_block),)](
        *args, **constants, VALUE_DIM=value_dim, KEY_BLOCK=tiling.key_block, VALUE_BLOCK=tiling.value_block,
        STAGES=tiling.stages, num_warps=tiling.warps,
    )  # fmt: skip


def _empty_outputs(
    v: torch.Tensor, cu_seqlens: torch.Tensor | None, delta: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    (batch, length, heads, _), chunk = v.shape, chunk_size(v.dtype)
    slots = count_slots(cu_seqlens, batch, length, chunk)
    gates = v.new_empty(slots, heads, 2, chunk, dtype=torch.float32)
    scores, inverses = (v.new_empty(count, heads, chunk, chunk) for count in (slots, slots if delta else 0))
    return v.new_empty(v.shape), gates, scores, inverses


def _forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    skip: torch.Tensor | None,
    cu_seqlens: torch.Tensor | None,
    scale: float,
    delta: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    (q, q_step), (k, k_step), (v, v_step) = _by_token(q), _by_token(k), _by_token(v)
    (batch, length, heads, _), cu_seqlens = v.shape, contiguous(cu_seqlens)
    warn_of_wrong_matmuls(q)
    guard_boundaries(cu_seqlens, length)
    out, gates, scores, inverses = _empty_outputs(v, cu_seqlens, delta)
    settings, constants = tilings(chip_of(v), v.dtype, k.shape[3], v.shape[3]), _constants(k, v, delta)
    sequences, tiling = count_sequences(cu_seqlens, batch), settings.prepare
    kernel.recurrence_prepare[(gates.shape[0] * heads,)](
        q, k, g.contiguous(), beta.contiguous(), gates, scores, inverses, scale, cu_seqlens, sequences,
        length, q_step, k_step, **constants, KEY_BLOCK=tiling.key_block,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    _scan(
        kernel.recurrence_scan, settings.scan, v, sequences, q, k, v, contiguous(skip), gates, scores,
        inverses, out, None, scale, cu_seqlens, length, q_step, k_step, v_step, **constants,
    )  # fmt: skip
    return out, gates, scores, inverses


def _empty_gradients(k: torch.Tensor, v: torch.Tensor, key_heads: int, with_skip: bool) -> list[torch.Tensor]:
    """dq, dk, dv, dg, dbeta and, with a skip, each token's share of its gradient."""
    batch, length, heads, _ = v.shape
    vectors = [k.new_empty(batch, length, key_heads, k.shape[3]) for _ in range(2)]
    scalars = [v.new_empty(batch, length, heads, dtype=torch.float32) for _ in range(2 + with_skip)]
    return [*vectors, v.new_empty(v.shape), *scalars]


def _backward(
    dout: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    skip: torch.Tensor | None,
    cu_seqlens: torch.Tensor | None,
    gates: torch.Tensor,
    scores: torch.Tensor,
    inverses: torch.Tensor,
    scale: float,
    delta: bool,
) -> list[torch.Tensor]:
    (q, q_step), (k, k_step), (v, v_step) = _by_token(q), _by_token(k), _by_token(v)
    (batch, length, heads, value_dim), (groups, key_dim) = v.shape, k.shape[2:]
    dout, skip, cu_seqlens = dout.contiguous(), contiguous(skip), contiguous(cu_seqlens)
    settings, constants = tilings(chip_of(v), v.dtype, key_dim, value_dim), _constants(k, v, delta)
    sequences, slots = count_sequences(cu_seqlens, batch), gates.shape[0]
    u, dz = v.new_empty(v.shape), v.new_empty(v.shape)
    states, dstates = (v.new_empty(slots, heads, value_dim, key_dim) for _ in range(2))
    _scan(
        kernel.recurrence_scan, settings.scan, v, sequences, q, k, v, None, gates, scores, inverses,
        u, states, scale, cu_seqlens, length, q_step, k_step, v_step, **constants,
    )  # fmt: skip
    _scan(
        kernel.recurrence_scan_backward, settings.scan, v, sequences, q, k, dout, gates, scores, inverses,
        dz, dstates, scale, cu_seqlens, length, q_step, k_step, **constants,
    )  # fmt: skip
    grads, tiling = _empty_gradients(k, v, heads, skip is not None), settings.gradients
    kernel.recurrence_gradients[(slots * heads,)](
        q, k, v, skip, dout, gates, u, dz, states, dstates, *grads[:5], None if skip is None else grads[5],
        scale, cu_seqlens, sequences, length, q_step, k_step, v_step, **constants, VALUE_DIM=value_dim,
        KEY_BLOCK=tiling.key_block, VALUE_BLOCK=tiling.value_block,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    if groups != heads:
        grads[:2] = (grad.view(batch, length, groups, heads // groups, key_dim).sum(3) for grad in grads[:2])
    return grads


def _fake_forward(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *inputs: Any
) -> tuple[torch.Tensor, ...]:
    *_, cu_seqlens, _, delta = inputs
    return _empty_outputs(v, cu_seqlens, delta)


def _fake_backward(
    dout: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, skip: torch.Tensor | None, *_: Any
) -> list[torch.Tensor]:
    return _empty_gradients(k, v, k.shape[2], skip is not None)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    q, k, v, _, _, skip, cu_seqlens, ctx.scale, ctx.delta = inputs
    ctx.save_for_backward(q, k, v, skip, cu_seqlens, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: torch.Tensor | None, *_: Any) -> tuple[torch.Tensor | None, ...]:
    if dout is None:
        return (None,) * 9
    q, k, v, skip, cu_seqlens, gates, scores, inverses = ctx.saved_tensors
    grads = _backward_op(dout, q, k, v, skip, cu_seqlens, gates, scores, inverses, ctx.scale, ctx.delta)
    return *grads[:5], None if skip is None else grads[5].sum((0, 1)), None, None, None


_backward_op = define_op("recurrence_backward", _backward, _fake_backward)
_forward_op = define_op(
    "recurrence", _forward, _fake_forward, backward=_differentiate, setup_context=_save, check=_check
)
