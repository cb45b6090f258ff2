"""Attention for a row whose tokens are split over ranks.

TorchTitan cuts the row into 2n pieces and gives rank r the pieces r and 2n - 1 - r. Its ring attention
exists only as CUDA kernels, so here each rank gathers the keys and values, which works on any device.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from primus_titan.model.shards import local


class GatheredAttention(nn.Module):
    """Takes and returns [batch, heads, tokens, width], as TorchTitan's inner attention does."""

    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        self.mesh, self.rank, self.pieces = mesh, mesh.get_local_rank(), 2 * mesh.size()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        k, v = self._whole(k), self._whole(v)
        size = q.size(2) // 2
        outputs = []
        for queries, seen in zip(q.chunk(2, 2), (self.rank + 1, self.pieces - self.rank), strict=True):
            end = seen * size
            mask = causal_lower_right(size, end)
            outputs.append(
                scaled_dot_product_attention(queries, k[:, :, :end], v[:, :, :end], mask, **options)
            )
        return torch.cat(outputs, 2)

    def _whole(self, part: Tensor) -> Tensor:
        split = DTensor.from_local(part.contiguous(), self.mesh, [Shard(2)])
        pieces = local(split.redistribute(placements=[Replicate()])).chunk(self.pieces, 2)
        return torch.cat(pieces[0::2] + pieces[1::2][::-1], 2)
