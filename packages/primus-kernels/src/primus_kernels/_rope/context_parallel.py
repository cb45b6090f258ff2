from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor


def context_parallel_positions(
    positions: Tensor, *, rank: int, size: int, cu_seqlens: Tensor | Sequence[int] | None = None
) -> Tensor:
    """Cut whole sequences' `positions` [..., sequence] to the tokens that one context-parallel rank holds.

    As in Megatron, each sequence is cut into `2 * size` equal chunks, and a rank holds chunk `rank` and the
    one as far from the end. `cu_seqlens` gives the bounds of packed sequences, from 0 to the full length. It
    is read on the host, so call this once for a batch and hand the result to `rope` in every layer.
    """
    op = "context_parallel_positions"
    if not 0 <= rank < size:
        raise ValueError(f"{op}: rank must be from 0 to size - 1 ({size - 1}), not {rank}")
    total = positions.shape[-1]
    if cu_seqlens is None:
        bounds = [0, total]
    else:
        bounds = cu_seqlens.tolist() if isinstance(cu_seqlens, Tensor) else list(cu_seqlens)
    if len(bounds) < 2 or bounds[0] != 0 or bounds[-1] != total or bounds != sorted(bounds):
        raise ValueError(f"{op}: cu_seqlens must rise from 0 to {total}, not {bounds}")
    if size == 1:
        return positions
    chunks = []
    for number, (start, end) in enumerate(pairwise(bounds)):
        if (end - start) % (2 * size):
            raise ValueError(
                f"{op}: sequence {number} has {end - start} tokens, which {size} ranks cannot share; "
                f"pad it to a multiple of {2 * size}"
            )
        chunk = (end - start) // (2 * size)
        chunks.append(positions.narrow(-1, start + rank * chunk, chunk))
        chunks.append(positions.narrow(-1, end - (rank + 1) * chunk, chunk))
    return torch.cat(chunks, dim=-1)
