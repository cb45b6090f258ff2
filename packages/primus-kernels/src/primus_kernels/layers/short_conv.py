"""LFM2's gated short convolution."""

from torch import Tensor

from primus_kernels import gated_conv1d
from primus_kernels.layers.host import Scope
from primus_kernels.layers.linear import Linear
from primus_kernels.layers.micro_batch import MicroBatch


class ShortConv:
    def __init__(self, scope: Scope, *, width: int) -> None:
        self._host, hidden = scope.host, scope.host.hidden_size
        self._input = Linear(scope, {"in_proj": 3 * hidden}, hidden, "column")
        self._weight = scope.parameter("conv1d.weight", hidden, 1, width)
        self._output = Linear(scope, {"out_proj": hidden}, hidden, "row")

    def __call__(self, x: Tensor, batch: MicroBatch) -> Tensor:
        projected, weight = self._input(x), self._weight().squeeze(1)
        return self._output(gated_conv1d(projected, weight, cu_seqlens=batch.offsets, impl=self._host.impl))
