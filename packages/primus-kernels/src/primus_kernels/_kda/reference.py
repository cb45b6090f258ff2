import torch
from torch import Tensor
from torch.nn.functional import softplus

from primus_kernels._sequences.packing import sequence_ids


def kimi_delta_attention(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor, cu_seqlens: Tensor | None
) -> Tensor:  # fmt: skip
    """Token by token, in fp32."""
    batch, length, heads, dim = q.shape
    queries, keys = (x.float() * torch.rsqrt(x.float().square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    ids = sequence_ids(cu_seqlens, length, q.device)
    goes_on = (ids == ids.roll(1))[:, None, None]
    decay = (-A_log.float().exp()[:, None] * softplus(a.float() + dt_bias.float())).exp() * goes_on
    state, outputs = queries.new_zeros(batch, heads, dim, v.shape[-1]), [v.float()[:, :0]]
    inputs = (queries * dim**-0.5, keys, v.float(), decay, b.float().sigmoid()[..., None])
    for query, key, value, kept, beta in zip(*(x.unbind(1) for x in inputs), strict=True):
        state = state * kept[..., None]
        error = value - (state * key[..., None]).sum(-2)
        state = state + key[..., None] * (beta * error)[..., None, :]
        outputs.append((state * query[..., None]).sum(-2)[:, None])
    return torch.cat(outputs, 1).to(v.dtype)
