"""What a kernel takes: plain tensors in the place of DTensors, and the choice of implementation."""

from typing import Literal

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

type Impl = Literal["auto", "triton", "reference"]


def local(tensor: Tensor) -> Tensor:
    """This rank's part, for work that the ranks share out.

    Each rank then finds only its own term of a replicated tensor's gradient, so the terms are summed.
    """
    if not isinstance(tensor, DTensor):
        return tensor
    placements = [Partial() if each.is_replicate() else each for each in tensor.placements]
    return tensor.to_local(grad_placements=placements)
