import torch
from torch import Tensor
from torch.nn.functional import pad


def mask_to_experts(mask: Tensor, top_k: int) -> Tensor:
    chosen, experts = mask.to(torch.uint8).sort(dim=1, descending=True, stable=True)
    return torch.where(chosen.bool(), experts, -1)[:, :top_k].int()


def plan(experts: Tensor, num_experts: int, num_rows: int, align: int) -> tuple[Tensor, Tensor, Tensor]:
    routed = (experts >= 0) & (experts < num_experts)
    # Slots that go nowhere sort last, as one more expert.
    keys = torch.where(routed, experts, num_experts).flatten().long()
    totals = keys.new_zeros(num_experts + 1).index_add_(0, keys, torch.ones_like(keys))
    padded = (totals + align - 1) // align * align
    ends = padded.cumsum(0)
    starts = ends - padded
    within = keys.argsort(stable=True).argsort() - (totals.cumsum(0) - totals)[keys]
    rows = (starts[keys] + within).view(experts.shape)
    kept = totals.minimum((num_rows - starts).clamp(min=0))
    rows = torch.where(routed & (rows < num_rows), rows, -1)
    return rows.int(), kept[:-1].int(), ends[:-1].clamp(max=num_rows).int()


def permute(x: Tensor, rows: Tensor, num_rows: int) -> Tensor:
    copies = x.float()[:, None].expand(-1, rows.shape[1], -1)
    # Row -1 is a spare one at the end.
    return copies.new_zeros((num_rows + 1, x.shape[1])).index_put((rows,), copies)[:-1].to(x.dtype)


def unpermute(y: Tensor, rows: Tensor, probs: Tensor | None) -> Tensor:
    picked = pad(y.float(), (0, 0, 0, 1))[rows]
    if probs is not None:
        picked = picked * torch.where(rows >= 0, probs, 0).float()[..., None]
    return picked.sum(1).to(y.dtype)


def reorder_chunks(x: Tensor, sizes: Tensor, order: Tensor, inverse: bool) -> Tensor:
    if inverse:
        sizes, order = sizes[order], order.argsort()
    rows = torch.arange(x.shape[0], device=x.device)
    ends = sizes[order].cumsum(0)
    chunk = torch.searchsorted(ends, rows, right=True).clamp(max=sizes.shape[0] - 1)
    source = sizes.cumsum(0)[order][chunk] - ends[chunk] + rows
    return pad(x, (0, 0, 0, 1))[torch.where((rows < ends[-1]) & (source < x.shape[0]), source, -1)]
