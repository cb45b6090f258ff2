"""The distributed optimizer's state in Megatron's fully reshardable format, with no all-gather.

That format gives each state tensor the shape of its parameter. A rank owns a flat range of the parameter,
which is a few rectangular blocks of it, so it saves and loads those blocks where they are.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import Tensor

from primus_megatron.model.shard_rows import pieces_of

type Function = Callable[..., Any]
type Shape = tuple[int, ...]


def describe_own_blocks(original: Function) -> Function:
    def describe(self: Any, model_state: Any, is_loading: bool = False, metadata: Any = None) -> Any:
        wholes = {
            id(each.data): each
            for each in nested_values(model_state)
            if isinstance(each, ShardedTensor | ShardedTensorFactory)
        }
        state = {}
        for number, (parameter, first) in enumerate(_own_ranges(self)):
            tensors = self._get_main_param_and_optimizer_states(parameter)
            pieces, copy = pieces_of(wholes[id(parameter)]), self.distributed_optimizer_instance_id
            state[number] = {
                name: list(_shards(pieces, name, flat.detach(), first, copy))
                for name, flat in tensors.items()
                if name != "step"
            }
        return state

    return describe


def load_own_blocks(original: Function) -> Function:
    @torch.no_grad()
    def load(self: Any, state: Any) -> None:
        for number, (parameter, _) in enumerate(_own_ranges(self)):
            flat = {name: _joined(parts) for name, parts in state[number].items()}
            self._set_main_param_and_optimizer_states(parameter, flat)
        if sync := getattr(self.optimizer, "_sync_hdo_state_to_sub_optimizers", None):  # CPU offloading
            sync()

    return load


def blocks(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """The offset and shape of each block that makes up the elements from `start` to `stop`, in order."""
    while start < stop:
        # The outermost axis along which whole slices fit.
        axis = next(
            axis
            for axis in range(len(shape))
            if start % (size := math.prod(shape[axis + 1 :])) == 0 and start + size <= stop
        )
        offset = tuple(start // math.prod(shape[each + 1 :]) % shape[each] for each in range(len(shape)))
        count = min((stop - start) // size, shape[axis] - offset[axis])
        yield offset, (*[1] * axis, count, *shape[axis + 1 :])
        start += count * size


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0].flatten() if len(parts) == 1 else torch.cat([part.flatten() for part in parts])


def _own_ranges(optimizer: Any) -> Iterator[tuple[Tensor, int]]:
    """Each parameter that this rank has state for, and the first element of its range."""
    for buffer in optimizer.gbuf_ranges:
        for buckets in buffer.values():
            for bucket in buckets:
                yield from ((each, ranges["param"].start) for each, ranges in bucket["param_map"].items())


def _in_memory_order(pieces: list[ShardedTensor]) -> list[ShardedTensor]:
    """In a stack of experts, each expert has its rows of every piece."""
    if len(pieces) == 1 or len(pieces[0].local_shape) < 3:
        return pieces
    return [
        replace(
            piece,
            local_shape=(1, *piece.local_shape[1:]),
            global_offset=(piece.global_offset[0] + expert, *piece.global_offset[1:]),
        )
        for expert in range(pieces[0].local_shape[0])
        for piece in pieces
    ]


def _shards(
    pieces: list[ShardedTensor], name: str, flat: Tensor, first: int, copy: int
) -> Iterator[ShardedTensor]:
    at = 0
    for piece in _in_memory_order(pieces):
        size, stacked = math.prod(piece.local_shape), (0,) * piece.prepend_axis_num
        for offset, shape in blocks(piece.local_shape, max(first, 0), min(first + len(flat), size)):
            data = flat[at : at + math.prod(shape)].view(shape)
            yield replace(
                piece,
                key=f"optimizer.state.{name}.{piece.key}",
                data=data,
                dtype=data.dtype,
                local_shape=shape,
                global_offset=tuple(map(sum, zip(piece.global_offset, (*stacked, *offset), strict=True))),
                axis_fragmentations=None,
                replica_id=(*piece.replica_id[:2], copy),
            )
            at += data.numel()
        first -= size
