import torch
from torch import Tensor
from torch.nn.functional import pad

from primus_kernels._sequences.packing import sequence_ids


def gated_conv1d(projected: Tensor, weight: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    before, after, x = projected.float().chunk(3, -1)
    length, gated = len(x), before * x
    ids, total = sequence_ids(cu_seqlens, length, x.device), torch.zeros_like(x)
    for back, tap in enumerate(weight.float().flip(1).unbind(1)):
        same = pad(ids, (back, 0), value=-1)[:length] == ids
        total = total + torch.where(same[:, None, None], pad(gated, (0, 0, 0, 0, back, 0))[:length], 0) * tap
    return (after * total).to(projected.dtype)
