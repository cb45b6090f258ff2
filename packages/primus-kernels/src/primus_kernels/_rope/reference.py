from collections.abc import Sequence

import torch
from torch import Tensor

from primus_kernels._norm.reference import rms_norm


def angles(positions: Tensor, inv_freq: Tensor, sections: Sequence[int], interleaved: bool) -> Tensor:
    """From positions [3, ...] to fp32 angles [..., 1, frequencies], which broadcast over heads."""
    index = torch.arange(inv_freq.shape[0], device=inv_freq.device)
    if interleaved:
        on_height = (index % 3 == 1) & (index < 3 * sections[1])
        on_width = (index % 3 == 2) & (index < 3 * sections[2])
    else:
        on_height, on_width = index >= sections[0], index >= sections[0] + sections[1]
    time, height, width = positions[..., None, None].float()
    return torch.where(on_width, width, torch.where(on_height, height, time)) * inv_freq


def rotate(x: Tensor, angle: Tensor, norm_weight: Tensor | None = None, eps: float = 0.0) -> Tensor:
    half = angle.shape[-1]
    wide = x.float() if norm_weight is None else rms_norm(x.float(), norm_weight, eps, zero_centered=False)
    first, second, rest = wide[..., :half], wide[..., half : 2 * half], wide[..., 2 * half :]
    cos, sin = angle.cos(), angle.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(x.dtype)


def split_qkv(qkv: Tensor, num_heads: int, num_kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    group = num_heads // num_kv_heads
    heads = torch.unflatten(qkv, -1, (num_kv_heads, group + 2, -1))
    return heads[..., :group, :].flatten(-3, -2), heads[..., group, :], heads[..., group + 1, :].contiguous()
