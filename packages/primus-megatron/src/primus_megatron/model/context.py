"""Context parallelism: each rank keeps its queries, and gathers every rank's keys and values.

A row is cut into 2n pieces, and rank r holds pieces r and 2n - 1 - r, which evens out the causal work.
"""

import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor
from torch.distributed import ProcessGroup


def _pieces_of(rank: int, ranks: int) -> tuple[int, int]:
    return rank, 2 * ranks - 1 - rank


def own_tokens(values: Tensor, group: ProcessGroup) -> Tensor:
    """This rank's share of the last axis."""
    if group.size() == 1:
        return values
    pieces = values.chunk(2 * group.size(), -1)
    return torch.cat([pieces[index] for index in _pieces_of(group.rank(), group.size())], -1)


def gather_context(values: Tensor, group: ProcessGroup) -> Tensor:
    """The whole first axis, in order. Its gradient is summed and scattered back."""
    pieces = gather_from_sequence_parallel_region(values, group=group).chunk(2 * group.size())
    return torch.cat([*pieces[::2], *pieces[::-2]])


def query_pieces(query: Tensor, group: ProcessGroup) -> list[tuple[Tensor, int]]:
    """This rank's two pieces, each with the number of keys that it may see."""
    indexes = _pieces_of(group.rank(), group.size())
    return [(piece, (index + 1) * len(piece)) for piece, index in zip(query.chunk(2), indexes, strict=True)]
