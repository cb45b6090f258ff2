"""Where a run of a parameter's rows lies in the checkpoint's tensors, which are the same on every layout."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import Tensor


def pieces_of(whole: ShardedTensor | ShardedTensorFactory) -> list[ShardedTensor]:
    """The parameter's rows in order. A gated projection is two pieces, which lie apart."""
    pieces = whole.build() if isinstance(whole, ShardedTensorFactory) else [whole]
    return [piece.without_data() for piece in pieces]


def by_sections(shard: ShardedTensor, sections: Sequence[int], group: Any) -> ShardedTensorFactory:
    """For a weight of which each tensor rank has its part of every section, one after the other."""
    pieces = [
        replace(
            shard.without_data(),
            local_shape=(rows // group.size(), *shard.local_shape[1:]),
            global_offset=(end - rows + group.rank() * rows // group.size(), *shard.global_offset[1:]),
            axis_fragmentations=None,
        )
        for rows, end in zip(sections, accumulate(sections), strict=True)
    ]
    return own_rows(pieces, shard.data, 0, shard.replica_id)


def own_rows(
    pieces: list[ShardedTensor], rows: Tensor, first: int, replica: tuple[int, ...]
) -> ShardedTensorFactory:
    """A factory, so that Megatron describes the optimizer's state for these rows in the same way."""

    def build(key: str, data: Tensor, replica_id: Any, flattened_range: None) -> list[ShardedTensor]:
        parts, at = [], -first
        for piece in pieces:
            start, stop = max(at, 0), min(at + piece.local_shape[0], len(data))
            if start < stop:
                part, (row, *rest) = data.detach()[start:stop], piece.global_offset
                parts.append(
                    replace(
                        piece,
                        key=key,
                        data=part,
                        dtype=part.dtype,
                        local_shape=tuple(part.shape),
                        global_offset=(row + start - at, *rest),
                        axis_fragmentations=None,
                        replica_id=replica_id,
                    )
                )
            at += piece.local_shape[0]
        return parts

    return ShardedTensorFactory(pieces[0].key, rows, build, torch.cat, replica)
