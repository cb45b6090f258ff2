import torch
import torch.nn.functional as F

from primus_kernels._causal_conv1d.reference import convolve


def pre_gated_delta_rule(
    qkvzba: torch.Tensor,
    conv_weight: torch.Tensor,
    conv_bias: torch.Tensor | None,
    A_log: torch.Tensor,
    dt_bias: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
    key_heads: int,
    key_dim: int,
    value_dim: int,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    heads = A_log.shape[0]
    keys, values = key_heads * key_dim, heads * value_dim
    qkv, z, b, a = qkvzba.split_with_sizes([2 * keys + values, values, heads, heads], -1)
    q, k, v = convolve(qkv, conv_weight, conv_bias, cu_seqlens).split_with_sizes([keys, keys, values], -1)

    def by_head(x: torch.Tensor, dim: int) -> torch.Tensor:
        return torch.unflatten(x, -1, (x.shape[-1] // dim, dim))

    def normalized(x: torch.Tensor) -> torch.Tensor:
        x = by_head(x, key_dim)
        x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
        return x.repeat_interleave(heads // key_heads, 2).to(qkvzba.dtype).contiguous()

    v = by_head(v, value_dim).to(qkvzba.dtype).contiguous()
    g = -A_log.float().exp() * F.softplus(a.float() + dt_bias.float())
    beta = b.float().sigmoid()
    return normalized(q), normalized(k), v, by_head(z, value_dim), beta.contiguous(), g.contiguous()
