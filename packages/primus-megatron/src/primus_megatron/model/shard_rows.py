"""Where a rank's part of a parameter lies in the checkpoint's tensors, which are the same on every layout."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import Tensor


def pieces_of(whole: ShardedTensor | ShardedTensorFactory) -> list[ShardedTensor]:
    """The parameter's rows in order. A gated projection is two pieces, which lie apart."""
    pieces = whole.build() if isinstance(whole, ShardedTensorFactory) else [whole]
    return [piece.without_data() for piece in pieces]


def by_sections(shard: ShardedTensor, sections: Sequence[int], axis: int, group: Any) -> ShardedTensorFactory:
    """For a weight of which each tensor rank has its part of every section, one after the other."""

    def along(values: tuple[int, ...], value: int) -> tuple[int, ...]:
        return *values[:axis], value, *values[axis + 1 :]

    pieces = [
        replace(
            shard.without_data(),
            local_shape=along(shard.local_shape, rows // group.size()),
            global_offset=along(shard.global_offset, end - rows + group.rank() * rows // group.size()),
            axis_fragmentations=None,
        )
        for rows, end in zip(sections, accumulate(sections), strict=True)
    ]
    return own_part(pieces, shard.data, [0] * shard.data.ndim, shard.replica_id)


def own_part(
    pieces: list[ShardedTensor], part: Tensor, corner: Sequence[int], replica: tuple[int, ...]
) -> ShardedTensorFactory:
    """For the part of a parameter that starts at `corner`.

    A factory, so that Megatron describes the optimizer's state for this part in the same way.
    """
    rows = max(part.ndim - 2, 0)  # the axis along which the pieces follow each other, also in a stack

    def build(key: str, data: Tensor, replica_id: Any, flattened_range: None) -> list[ShardedTensor]:
        found, at = [], -np.array(corner)
        for piece in pieces:
            start, stop = np.maximum(at, 0), np.minimum(at + piece.local_shape, data.shape)
            if (start < stop).all():
                inside = data.detach()[*map(slice, start, stop)]
                found.append(
                    replace(
                        piece,
                        key=key,
                        data=inside,
                        dtype=inside.dtype,
                        local_shape=tuple(inside.shape),
                        global_offset=tuple((start - at + piece.global_offset).tolist()),
                        axis_fragmentations=None,
                        replica_id=replica_id,
                    )
                )
            at[rows] += piece.local_shape[rows]
        return found

    return ShardedTensorFactory(pieces[0].key, part, build, partial(torch.cat, dim=rows), replica)
