"""An all-gather by the GPU's copy engines (SDMA on AMD), which leaves its compute units to the layers.

Each rank puts its shard in symmetric memory, and copies the others' from theirs. The ranks must share a node.
"""

from functools import cache
from typing import Any

import torch
import torch.distributed._symmetric_memory as symmetric
from torch import Tensor
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather

_STAGING_BYTES = 64 * 2**20


class CopyEngineAllGather(DefaultAllGather):
    """For `FSDPModule.set_custom_all_gather`."""

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> None:
        start_all_gather(output_tensor, input_tensor, group).wait()


def start_all_gather(whole: Tensor, shard: Tensor, group: Any) -> torch.cuda.Event:
    """`shard` may be this rank's part of `whole`. Both must live until the returned event has been waited for."""
    peers, stream = _staging(group)
    rank, ranks = group.rank(), group.size()
    own, parts = shard.detach().view(torch.uint8), whole.detach().view(torch.uint8).view(ranks, -1)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for piece, targets in zip(own.split(_STAGING_BYTES), parts.split(_STAGING_BYTES, 1), strict=True):
            peers.get_buffer(rank, piece.shape, torch.uint8).copy_(piece)
            peers.barrier()
            for step in range(ranks):  # each rank starts at another peer, so that all links are busy
                peer = (rank + step) % ranks
                targets[peer].copy_(peers.get_buffer(peer, piece.shape, torch.uint8))
            peers.barrier()
    done: torch.cuda.Event = stream.record_event()
    return done


@cache
def _staging(group: Any) -> tuple[Any, torch.cuda.Stream]:
    _buffers.append(
        symmetric.empty(
            _STAGING_BYTES, dtype=torch.uint8, device=torch.device("cuda", torch.cuda.current_device())
        )
    )
    return symmetric.rendezvous(_buffers[-1], group), torch.cuda.Stream()


_buffers: list[Tensor] = []
"""The peers' handles do not keep a rank's own buffer alive."""
