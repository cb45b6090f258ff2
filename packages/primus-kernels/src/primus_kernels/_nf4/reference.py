import functools

import torch
from torch import Tensor

# Appendix E of the QLoRA paper (Dettmers et al., 2023): quantiles of a normal distribution, with an exact zero.
_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


@functools.cache
def levels_on(device: torch.device) -> Tensor:
    return torch.tensor(_LEVELS, dtype=torch.float32, device=device)


def quantize_blocks(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """The bytes and the scale of each row."""
    levels, scales = levels_on(blocks.device), blocks.abs().amax(1)
    normalized = blocks * scales.float().clamp(min=torch.finfo(torch.float32).tiny).reciprocal()[:, None]
    codes = torch.bucketize(normalized, (levels[:-1] + levels[1:]) / 2, out_int32=True).to(torch.uint8)
    return codes[:, 0::2] << 4 | codes[:, 1::2], scales


def dequantize(packed: Tensor, scales: Tensor) -> Tensor:
    codes = torch.stack([packed >> 4, packed & 15], -1).view(scales.numel(), -1)
    values = levels_on(packed.device)[codes.int()] * scales.view(-1, 1)
    return values.to(scales.dtype).view(*packed.shape[:-1], -1)
