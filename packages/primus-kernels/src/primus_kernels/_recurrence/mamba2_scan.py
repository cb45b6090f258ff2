import torch

from primus_kernels._recurrence.op import check_inputs, recur
from primus_kernels._runtime.dispatch import Impl

_OP = "mamba2_scan"


def mamba2_scan(
    x: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    D: torch.Tensor | None = None,
    *,
    cu_seqlens: torch.Tensor | None = None,
    impl: Impl = "auto",
) -> torch.Tensor:
    """Mamba2's selective scan. Each sequence and head starts from a state S of zeros:

        S = exp(dt[t] * A) * S + outer(B[t], dt[t] * x[t])
        y[t] = C[t] @ S + D * x[t]

    Args:
        x: [batch, length, heads, head_dim]. It, B and C may be slices of one convolution's output.
        dt: [batch, length, heads], the step after its bias and softplus; best in fp32.
        A: [heads], negative: `-exp(A_log)`.
        B, C: [batch, length, groups, state_dim], with `state_dim`, like `head_dim`, up to 256.
        D: [heads].
        cu_seqlens: [sequences + 1] offsets of the sequences packed into a batch of one row.

    Returns:
        A contiguous tensor with the shape and dtype of `x`.
    """
    check_inputs(_OP, {"C": C, "B": B, "x": x}, {"dt": dt}, {"A": A, "D": D}, cu_seqlens)
    dt = dt.float()
    return recur(_OP, impl, C, B, x, dt * A.float(), dt, D, cu_seqlens, scale=1.0, delta=False)
