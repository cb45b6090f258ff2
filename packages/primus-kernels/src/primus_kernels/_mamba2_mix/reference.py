import torch
import torch.nn.functional as F
from torch import Tensor

from primus_kernels._causal_conv1d.reference import convolve


def scan_inputs(
    projected: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    A_log: Tensor,
    dt_bias: Tensor,
    cu_seqlens: Tensor | None,
    head_dim: int,
    groups: int,
    state_dim: int,
) -> tuple[Tensor, ...]:
    """C, B and x, the logarithm of the decay, the step and the gate."""
    heads = A_log.shape[0]
    inner, states = heads * head_dim, groups * state_dim
    z, xBC, dt = projected.split_with_sizes([inner, inner + 2 * states, heads], -1)
    xBC = convolve(xBC, weight, bias, cu_seqlens).to(projected.dtype)
    x, B, C = xBC.split_with_sizes([inner, states, states], -1)
    dt = F.softplus(dt.float() + dt_bias.float())
    return (
        torch.unflatten(C, -1, (groups, state_dim)),
        torch.unflatten(B, -1, (groups, state_dim)),
        torch.unflatten(x, -1, (heads, head_dim)),
        -A_log.float().exp() * dt,
        dt,
        torch.unflatten(z, -1, (heads, head_dim)),
    )
