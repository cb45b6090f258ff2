import torch
import torch.nn.functional as F
from torch import Tensor


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor, group_size: int, eps: float, gate_first: bool
) -> Tensor:
    def grouped(channels: Tensor) -> Tensor:
        return torch.unflatten(channels.float(), -1, (channels.shape[-1] // group_size, group_size))

    wide, opening = grouped(x.flatten(2)), F.silu(grouped(gate.flatten(2)))
    if gate_first:
        wide = wide * opening
    y = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * grouped(weight)
    return (y if gate_first else y * opening).flatten(2).to(x.dtype).contiguous()
