import torch
import torch.nn.functional as F

from primus_kernels._sequences.packing import sequence_ids


def convolve(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, cu_seqlens: torch.Tensor | None
) -> torch.Tensor:
    """silu(bias + sum over lags of weight[:, -1 - lag] * x[t - lag]), left in fp32."""
    length, width = x.shape[1], weight.shape[1]
    ids = sequence_ids(cu_seqlens, length, x.device)
    padded, padded_ids = F.pad(x.float(), (0, 0, width - 1, 0)), F.pad(ids, (width - 1, 0), value=-1)
    total = x.new_zeros((), dtype=torch.float32) if bias is None else bias.float()
    for tap in range(width):
        same_sequence = (padded_ids[tap : tap + length] == ids)[:, None]
        total = total + weight[:, tap].float() * torch.where(same_sequence, padded[:, tap : tap + length], 0)
    return F.silu(total)
