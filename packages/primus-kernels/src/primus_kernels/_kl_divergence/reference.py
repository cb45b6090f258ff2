"""What the kernels of the same names do."""

import torch
from torch import Tensor


def kl_statistics(
    student: Tensor, teacher: Tensor, target: Tensor, statistics: Tensor, first_id: int, valid: int, temperature: float
) -> None:  # fmt: skip
    s, t = student[:, :valid].float(), teacher[:, :valid].float()
    sums = [each.logsumexp(1) for each in (s / temperature, t / temperature, s)]
    gap = ((t / temperature).softmax(1) * (t - s)).sum(1) / temperature
    picked = torch.where(_is_target(target, first_id, valid), s, 0).sum(1)
    torch.stack([*sums, gap, picked], 1, out=statistics)


def kl_gradient(
    student: Tensor, teacher: Tensor, target: Tensor, statistics: Tensor, first_id: int, valid: int, temperature: float,
    soft: float, hard: float,
) -> None:  # fmt: skip
    s, t = student[:, :valid].float(), teacher[:, :valid].float()
    q, p, plain = (
        (z - statistics[:, n, None]).exp() for n, z in enumerate((s / temperature, t / temperature, s))
    )
    gradient = soft * (q - p) + hard * (plain - _is_target(target, first_id, valid).float())
    student[:, :valid] = torch.where(target[:, None] >= 0, gradient, 0)
    student[:, valid:] = 0


def _is_target(target: Tensor, first_id: int, valid: int) -> Tensor:
    return torch.arange(first_id, first_id + valid, device=target.device) == target[:, None]
