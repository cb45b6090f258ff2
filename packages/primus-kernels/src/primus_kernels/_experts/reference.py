import torch
from torch import Tensor
from torch.nn.functional import linear, pad


def grouped_linear(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    ends = offsets.tolist()
    parts = zip([0, *ends[:-1]], ends, weight.unbind(), strict=True)
    y = torch.cat([linear(x[start:end], expert) for start, end, expert in parts])
    return pad(y, (0, 0, 0, x.shape[0] - y.shape[0]))


def add_expert_grads(total: Tensor, dy: Tensor, x: Tensor, offsets: Tensor) -> None:
    ends = offsets.tolist()
    for start, end, expert in zip([0, *ends[:-1]], ends, total.unbind(), strict=True):
        expert.addmm_(dy[start:end].float().t(), x[start:end].float())
