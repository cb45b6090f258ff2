"""What the kernels of the same names do."""

import torch
from torch import Tensor


def kl_statistics(
    student: Tensor, teacher: Tensor, target: Tensor, statistics: Tensor, first_id: int, valid: int,
    caps: list[float], temperature: float,
) -> None:  # fmt: skip
    s, t = _capped(student[:, :valid], caps[0]), _capped(teacher[:, :valid], caps[1])
    sums = [each.logsumexp(1) for each in (s / temperature, t / temperature, s)]
    gap = ((t / temperature).softmax(1) * (t - s)).sum(1) / temperature
    picked = torch.where(_is_target(target, first_id, valid), s, 0).sum(1)
    torch.stack([*sums, gap, picked], 1, out=statistics)


def kl_gradient(
    student: Tensor, teacher: Tensor, target: Tensor, statistics: Tensor, first_id: int, valid: int,
    caps: list[float], temperature: float, soft: float, hard: float,
) -> None:  # fmt: skip
    s, t = _capped(student[:, :valid], caps[0]), _capped(teacher[:, :valid], caps[1])
    q, p, plain = (
        (z - statistics[:, n, None]).exp() for n, z in enumerate((s / temperature, t / temperature, s))
    )
    gradient = soft * (q - p) + hard * (plain - _is_target(target, first_id, valid).float())
    if caps[0]:
        gradient *= 1 - (s / caps[0]).square()
    student[:, :valid] = torch.where(target[:, None] >= 0, gradient, 0)
    student[:, valid:] = 0


def _capped(logits: Tensor, cap: float) -> Tensor:
    return cap * (logits.float() / cap).tanh() if cap else logits.float()


def _is_target(target: Tensor, first_id: int, valid: int) -> Tensor:
    return torch.arange(first_id, first_id + valid, device=target.device) == target[:, None]
