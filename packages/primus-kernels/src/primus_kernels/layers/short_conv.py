"""LFM2's gated short convolution."""

from torch import Tensor

from primus_kernels import gated_conv1d
from primus_kernels.layers.head_split import HeadSplit
from primus_kernels.layers.host import Scope
from primus_kernels.layers.linear import Linear
from primus_kernels.layers.micro_batch import MicroBatch


class ShortConv:
    def __init__(self, scope: Scope, *, width: int) -> None:
        self._host, hidden = scope.host, scope.host.hidden_size
        self._split, self._sections = HeadSplit(scope.host), [(hidden, 1)] * 3  # each channel is on its own
        self._input = Linear(scope, {"in_proj": 3 * hidden}, hidden, "column", sections=[hidden] * 3)
        self._weight = self._split.parameter(scope, "conv1d.weight", [(hidden, 1)], 1, width)
        self._output = Linear(scope, {"out_proj": hidden}, hidden, "row")

    def __call__(self, x: Tensor, batch: MicroBatch) -> Tensor:
        projected, weight = self._split.to_heads(self._input(x), self._sections), self._weight().squeeze(1)
        mixed = gated_conv1d(projected, weight, cu_seqlens=batch.offsets, impl=self._host.impl)
        return self._output(self._split.to_tokens(mixed))
