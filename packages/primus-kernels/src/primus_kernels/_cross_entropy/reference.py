import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear


def token_losses(hidden: Tensor, weight: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    logits = linear(hidden, weight).float()
    return cross_entropy(logits, target.long(), ignore_index=ignore_index, reduction="none")


def cross_entropy_rows(
    logits: Tensor,
    target: Tensor,
    weight: Tensor,
    logsumexp: Tensor,
    picked: Tensor,
    first_id: int,
    valid: int,
    *,
    statistics: bool,
    gradient: bool,
    z_loss: float,
    softcap: float,
) -> None:
    """What the kernel of the same name does."""
    z = logits[:, :valid].float()
    z = softcap * (z / softcap).tanh() if softcap else z
    is_target = torch.arange(first_id, first_id + valid, device=z.device) == target[:, None]
    if statistics:
        logsumexp.copy_(z.logsumexp(1))
        picked.copy_(torch.where(is_target, z, 0).sum(1))
    if gradient:
        grown = (z - logsumexp[:, None]).exp_() * (1 + 2 * z_loss * logsumexp[:, None])
        slope = 1 - (z / softcap).square() if softcap else 1
        logits[:, :valid] = (grown - is_target.float()) * weight[:, None] * slope
        logits[:, valid:] = 0
