"""The library op behind `gated_delta_rule` and `mamba2_scan`.

The backward pass replays the scan to get each chunk's state back. Keeping those would triple the memory that every
layer holds beyond its inputs.
"""

from typing import Any

import torch

from primus_kernels._recurrence import hopper, portable, reference
from primus_kernels._runtime.checks import check_same_device, check_tensor
from primus_kernels._runtime.dispatch import Impl, use_triton
from primus_kernels._runtime.layout import contiguous
from primus_kernels._runtime.library import define_op
from primus_kernels._sequences.packing import check_packing, guard_boundaries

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


def _by_token(x: torch.Tensor) -> torch.Tensor:
    """Return `x` with all its tokens `stride(1)` apart. A slice of channels needs no copy."""
    (batch, length, heads, dim), (row, step, head, unit) = x.shape, x.stride()
    if length > 1 and unit == 1 and (heads == 1 or head == dim) and (batch == 1 or row == length * step):
        return x
    # `contiguous` would leave the stride of a single token as it is.
    return x.clone(memory_format=torch.contiguous_format)


def _launcher(k: torch.Tensor, v: torch.Tensor) -> type[hopper.Call | portable.Call]:
    return hopper.Call if hopper.takes(k, v) else portable.Call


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
    guard_boundaries(contiguous(cu_seqlens), v.shape[1])
    launcher, qkv = _launcher(k, v), tuple(map(_by_token, (q, k, v)))
    out, saved = v.new_empty(v.shape), launcher.empty_saved(v, cu_seqlens, delta)
    launcher(qkv, skip, cu_seqlens, saved, scale, delta).forward(g.contiguous(), beta.contiguous(), out)
    return out, *saved


def _empty_gradients(v: torch.Tensor, with_skip: bool) -> list[torch.Tensor]:
    """dv, dg, dbeta and, with a skip, each token's share of its gradient."""
    scalars = [v.new_empty(v.shape[:3], dtype=torch.float32) for _ in range(2 + with_skip)]
    return [v.new_empty(v.shape), *scalars]


def _backward(
    dout: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    skip: torch.Tensor | None,
    cu_seqlens: torch.Tensor | None,
    saved: list[torch.Tensor],
    scale: float,
    delta: bool,
) -> list[torch.Tensor]:
    call = _launcher(k, v)(tuple(map(_by_token, (q, k, v))), skip, cu_seqlens, tuple(saved), scale, delta)
    grads = _empty_gradients(v, skip is not None)
    return [*(_sum_parts(grad, k.shape[2]) for grad in call.backward(dout.contiguous(), *grads)), *grads]


def _sum_parts(grad: torch.Tensor, groups: int) -> torch.Tensor:
    if grad.shape[2] == groups:
        return grad
    parts = torch.unflatten(grad, 2, (groups, -1))
    return parts.select(3, 0) + parts.select(3, 1) if parts.shape[3] == 2 else parts.sum(3)


def _fake_forward(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *inputs: Any
) -> tuple[torch.Tensor, ...]:
    *_, cu_seqlens, _, delta = inputs
    return v.new_empty(v.shape), *_launcher(k, v).empty_saved(v, cu_seqlens, delta)


def _fake_backward(
    dout: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, skip: torch.Tensor | None, *_: Any
) -> list[torch.Tensor]:
    return [q.new_empty(q.shape), k.new_empty(k.shape), *_empty_gradients(v, skip is not None)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    q, k, v, _, _, skip, cu_seqlens, ctx.scale, ctx.delta = inputs
    ctx.save_for_backward(q, k, v, skip, cu_seqlens, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: torch.Tensor | None, *_: Any) -> tuple[torch.Tensor | None, ...]:
    if dout is None:
        return (None,) * 9
    q, k, v, skip, cu_seqlens, *saved = ctx.saved_tensors
    grads = _backward_op(dout, q, k, v, skip, cu_seqlens, saved, ctx.scale, ctx.delta)
    return *grads[:5], None if skip is None else grads[5].sum((0, 1)), None, None, None


_backward_op = define_op("recurrence_backward", _backward, _fake_backward)
_forward_op = define_op(
    "recurrence", _forward, _fake_forward, backward=_differentiate, setup_context=_save, check=_check
)
