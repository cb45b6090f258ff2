"""Walks the tokens in chunks: logits, their loss and gradient in place, then both gradient products."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from primus_kernels._cross_entropy import kernel, reference
from primus_kernels._runtime.chips import cdiv, chip_of, next_power_of_2
from primus_kernels._weight_grad.op import add_product


class _Settings(NamedTuple):
    chunk_bytes: int  # every chunk reads and writes the whole fp32 weight gradient, so chunks must be large
    tile: int
    per_thread: int


_SETTINGS = {"default": _Settings(2**29, 32768, 32), "interpreter": _Settings(2**26, 512, 32)}


class Gradients(NamedTuple):
    """Where the gradients of `scale * Σ token_weight * loss` go. Either tensor may be left out."""

    hidden: Tensor | None
    weight: Tensor | None  # fp32
    accumulate: bool = False  # add to `weight` rather than overwrite it
    scale: float = 1.0  # applied by the matrix products in fp32, where a small one cannot underflow
    token_weight: Tensor | None = None


def token_losses(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    gradients: Gradients,
    *,
    ignore_index: int,
    vocab_size: int,
    group: "dist.ProcessGroup | None" = None,
    triton: bool = True,
) -> Tensor:
    """Return each token's fp32 loss (0 if ignored, NaN for a target out of range) and fill `gradients`."""
    tokens, width = hidden.shape[0], weight.shape[0]
    first_id = 0 if group is None else dist.get_rank(group) * width
    valid = min(max(vocab_size - first_id, 0), width)
    target = target.contiguous()
    kept = target != ignore_index
    counted = kept & (target >= 0) & (target < vocab_size)
    row_weight = counted.float()
    if gradients.token_weight is not None:
        row_weight = torch.where(counted, gradients.token_weight, 0.0)
    wanted = gradients.hidden is not None or gradients.weight is not None
    rows = _launch_rows if triton else reference.cross_entropy_rows

    stride = cdiv(width, 64) * 64  # aligned rows, whatever the vocabulary
    size = _chunk_size(tokens, stride * hidden.element_size(), chip_of(hidden).select(_SETTINGS).chunk_bytes)
    buffer, parts = hidden.new_empty((min(size, tokens), stride)), _aligned_parts(width)
    logsumexp, picked = (hidden.new_empty(tokens, dtype=torch.float32) for _ in range(2))
    if tokens == 0 and gradients.weight is not None and not gradients.accumulate:
        gradients.weight.zero_()
    for start in range(0, tokens, size):
        chunk = slice(start, start + size)
        padded = buffer[: min(size, tokens - start)]
        for part in parts:
            torch.mm(hidden[chunk], weight[part].t(), out=padded[:, part])
        arguments = (
            padded,
            target[chunk],
            row_weight[chunk],
            logsumexp[chunk],
            picked[chunk],
            first_id,
            valid,
        )
        rows(*arguments, statistics=True, gradient=wanted and group is None)
        if group is not None:
            _combine_ranks(logsumexp[chunk], picked[chunk], group)
            if wanted:
                rows(*arguments, statistics=False, gradient=True)
        for done, part in enumerate(parts):
            dlogits, scale = padded[:, part], gradients.scale
            if gradients.hidden is not None:
                gradients.hidden[chunk].addmm_(dlogits, weight[part], beta=min(done, 1), alpha=scale)
            if gradients.weight is not None:
                beta = 1.0 if start or gradients.accumulate else 0.0
                add_product(gradients.weight[part], dlogits.t(), hidden[chunk], alpha=scale, beta=beta)
    return torch.where(counted, logsumexp - picked, torch.where(kept, torch.nan, 0.0))


def _aligned_parts(width: int) -> list[slice]:
    """cuBLAS is several times slower on a size that is no multiple of 8, so the odd end goes apart.

    It comes first, so that the large part of the hidden states' gradient is rounded only once.
    """
    body = width // 64 * 64
    return [slice(body, width), slice(0, body)] if body and width % 8 else [slice(0, width)]


def _chunk_size(tokens: int, row_bytes: int, budget: int) -> int:
    """Equal chunks within the budget, in whole tiles of the matrix products where the budget allows."""
    most = max(budget // row_bytes, 1)
    tile = 256 if most >= 256 else 1
    chunks = max(cdiv(tokens, most // tile * tile), 1)
    return max(cdiv(tokens, chunks * tile), 1) * tile


def _combine_ranks(logsumexp: Tensor, picked: Tensor, group: "dist.ProcessGroup") -> None:
    """Turn each rank's statistics into the whole vocabulary's, with one collective."""
    gathered = logsumexp.new_empty((dist.get_world_size(group), 2, logsumexp.shape[0]))
    dist.all_gather_into_tensor(gathered.view(-1), torch.cat([logsumexp, picked]), group=group)
    torch.logsumexp(gathered[:, 0], 0, out=logsumexp)
    torch.sum(gathered[:, 1], 0, out=picked)


def _launch_rows(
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
) -> None:
    chip = chip_of(logits)
    settings = chip.select(_SETTINGS)
    count, stride = logits.shape
    run = 16 // logits.element_size()
    block = min(next_power_of_2(stride), settings.tile)
    kernel.cross_entropy_rows[(count,)](
        logits, target, weight, logsumexp, picked, first_id, stride, valid, statistics, gradient,
        block // run, run, num_warps=chip.warps(block, settings.per_thread),
    )  # fmt: skip
