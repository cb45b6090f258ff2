import torch

from primus_kernels._recurrence.op import check_inputs, recur
from primus_kernels._runtime.dispatch import Impl

_OP = "gated_delta_rule"


def gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    g: torch.Tensor,
    beta: torch.Tensor,
    scale: float | None = None,
    cu_seqlens: torch.Tensor | None = None,
    impl: Impl = "auto",
) -> torch.Tensor:
    """The recurrence of a gated delta net. Each sequence and head starts from a state S of zeros:

        S = exp(g[t]) * S
        S = S + outer(k[t], beta[t] * (v[t] - k[t] @ S))
        out[t] = scale * q[t] @ S

    Args:
        q, k: [batch, length, key_heads, key_dim], with `key_dim` up to 256. Keys should have unit length, or
            the recurrence itself can diverge. Each serves `heads // key_heads` neighbouring heads.
        v: [batch, length, heads, value_dim], with `value_dim` up to 256.
        g: [batch, length, heads], the logarithm of the decay: finite and at most 0.
        beta: [batch, length, heads], the strength of each write.
        scale: `key_dim ** -0.5` unless given.
        cu_seqlens: [sequences + 1] offsets of the sequences packed into a batch of one row.

    Returns:
        A contiguous tensor with the shape and dtype of `v`.
    """
    check_inputs(_OP, {"q": q, "k": k, "v": v}, {"g": g, "beta": beta}, {}, cu_seqlens)
    scale = k.shape[3] ** -0.5 if scale is None else scale
    return recur(_OP, impl, q, k, v, g, beta, None, cu_seqlens, scale, delta=True)
