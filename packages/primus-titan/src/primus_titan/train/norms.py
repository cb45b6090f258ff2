"""Each layer's weights and gradients."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

_ENDS = {"tok_embeddings": "embedding", "visual": "embedding", "norm": "norm", "output": "head"}


@torch.no_grad()
def sums_of_squares(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """For each part of the whole model, from this stage's tensors by their keys in a checkpoint."""
    norms: dict[str, list[Tensor]] = defaultdict(list)
    for key, tensor in tensors.items():
        first, second, *_ = key.split(".")
        norm = torch.linalg.vector_norm(tensor)
        norms[_ENDS.get(first, f"layers.{second}")].append(
            norm.full_tensor() if isinstance(norm, DTensor) else norm
        )
    stages: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(
        stages, {part: float(torch.stack(each).square().sum()) for part, each in norms.items()}
    )
    return {part: total for stage in stages for part, total in stage.items()}
