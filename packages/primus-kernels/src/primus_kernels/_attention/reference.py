import torch

from primus_kernels._sequences.packing import sequence_ids


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    sinks: torch.Tensor | None,
    cu_seqlens: torch.Tensor | None,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> torch.Tensor:
    """The whole score matrix, in fp32."""
    queries, keys, group = q.shape[1], k.shape[1], q.shape[2] // k.shape[2]
    position, ids = torch.arange(keys, device=q.device), sequence_ids(cu_seqlens, keys, q.device)
    distance = position[keys - queries :, None] - position
    visible = (distance >= 0) & (ids[keys - queries :, None] == ids)
    if window is not None:
        visible = visible & (distance < window)
    with torch.autocast(q.device.type, enabled=False):
        scores = torch.einsum("bqhd,bkhd->bhqk", q.float() * scale, k.float().repeat_interleave(group, 2))
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        scores = scores.masked_fill(~visible, float("-inf"))
        if sinks is not None:
            scores = torch.cat([scores, sinks.float()[:, None, None].expand(*scores.shape[:3], 1)], -1)
        weights = scores.softmax(-1)[..., :keys]
        out = torch.einsum("bhqk,bkhd->bqhd", weights, v.float().repeat_interleave(group, 2))
    return out.to(q.dtype).contiguous()
