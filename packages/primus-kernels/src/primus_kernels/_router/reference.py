import torch
from torch import Tensor


def route(
    logits: Tensor,
    bias: Tensor | None,
    top_k: int,
    sigmoid: bool,
    normalize: bool,
    scale: float,
    groups: int,
    top_groups: int,
    group_top_k: int,
) -> tuple[Tensor, Tensor, Tensor]:
    scores = logits.float().sigmoid() if sigmoid else logits.float().softmax(-1)
    choice = scores.detach() if bias is None else scores.detach() + bias.detach().float()
    if top_groups < groups:
        grouped = torch.unflatten(choice, -1, (groups, -1))
        best = _top(grouped.topk(group_top_k).values.sum(-1), top_groups)
        allowed = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter(-1, best, True)
        choice = torch.where(allowed[..., None], grouped, -torch.inf).flatten(-2)
    experts = _top(choice, top_k)
    probs = scores.gather(-1, experts)
    return (_shares(probs) if normalize else probs) * scale, experts, _shares(scores) if sigmoid else scores


def _top(values: Tensor, count: int) -> Tensor:
    """Unlike `topk`, a stable sort settles ties, in favour of the lower index."""
    return values.sort(dim=-1, descending=True, stable=True).indices[..., :count].contiguous()


def _shares(values: Tensor) -> Tensor:
    return values / (values.sum(-1, keepdim=True) + 1e-20)
