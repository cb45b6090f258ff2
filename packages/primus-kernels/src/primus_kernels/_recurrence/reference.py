import torch
import torch.nn.functional as F

from primus_kernels._sequences.packing import sequence_ids

_CHUNK = 64


def recur(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    skip: torch.Tensor | None,
    cu_seqlens: torch.Tensor | None,
    scale: float,
    delta: bool,
) -> torch.Tensor:
    """The formulas of kernel.py, in fp32. Here chunks ignore boundaries, and masks cut the decay."""
    batch, length, heads, value_dim = v.shape
    chunks = max((length + _CHUNK - 1) // _CHUNK, 1)
    padding = chunks * _CHUNK - length

    def chunked(x: torch.Tensor) -> torch.Tensor:
        """[batch, length, heads or fewer, dim] -> [chunks, batch, heads, _CHUNK, dim]"""
        x = F.pad(x.float(), (0, 0, 0, 0, 0, padding)).repeat_interleave(heads // x.shape[2], 2)
        return x.reshape(batch, chunks, _CHUNK, heads, x.shape[3]).permute(1, 0, 3, 2, 4)

    ids = F.pad(sequence_ids(cu_seqlens, length, v.device), (0, padding), value=-1).view(
        chunks, 1, 1, _CHUNK, 1
    )
    previous_ids = ids[..., -1:, :].roll(1, 0)
    queries, keys, values = chunked(q) * scale, chunked(k), chunked(v)
    log_decay, strength = chunked(g[..., None]), chunked(beta[..., None])
    # Summing each span on its own avoids the cancellation in a difference of running totals.
    spans = log_decay.expand(-1, -1, -1, -1, _CHUNK).tril(-1).cumsum(-2)
    between = spans.exp().tril() * (ids == ids.mT)
    since_start = log_decay.cumsum(-2).exp() * (ids == previous_ids)
    until_end = between[..., -1, :, None]

    with torch.autocast(v.device.type, enabled=False):
        scores = queries @ keys.mT * between
        written, erased = strength * values, torch.zeros_like(keys)
        if delta:
            system = strength * (keys @ keys.mT) * between
            targets = torch.cat([written, strength * since_start * keys], -1)
            solved = torch.linalg.solve_triangular(system, targets, upper=False, unitriangular=True)
            written, erased = solved[..., :value_dim], solved[..., value_dim:]
        state = values.new_zeros(batch, heads, k.shape[3], value_dim)
        outputs = []
        parts = (queries * since_start, scores, written, erased, keys * until_end, since_start[..., -1:, :])
        for query, score, write, erase, key, kept in zip(*(part.unbind() for part in parts), strict=True):
            update = write - erase @ state if delta else write
            outputs.append(query @ state + score @ update)
            state = kept * state + key.mT @ update

    out = torch.stack(outputs, 1).transpose(2, 3).flatten(1, 2)[:, :length]
    if skip is not None:
        out = out + skip.float()[:, None] * v.float()
    return out.to(v.dtype).contiguous()
