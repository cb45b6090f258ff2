"""The model converter that puts primus-kernels into TorchTitan's layers.

Only the classes change, so the parameters keep their names and a checkpoint loads on either path. No op here
both takes a weight and has two outputs: PyTorch's zero-bubble schedules get such a weight's gradient wrong.
"""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.functional import linear
from torchtitan.models.qwen3.model.model import Attention, FeedForward

from primus_kernels import rms_norm, rope, swiglu
from primus_titan.model.decoder import Decoder
from primus_titan.model.shards import local

type Impl = Literal["auto", "triton", "reference"]


class TunedNorm(nn.RMSNorm):
    impl: Impl
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        y = rms_norm(local(x), local(self.weight), eps=self.eps, impl=self.impl)
        return DTensor.from_local(y, x.device_mesh, x.placements) if isinstance(x, DTensor) else y


class TunedAttention(Attention):
    impl: Impl

    def forward(self, x: Tensor, frequencies: Tensor, masks: None, positions: Tensor | None) -> Any:
        projections = (self.wq, self.wk, self.wv)
        heads = _project(x, *projections).unflatten(-1, (-1, self.head_dim))
        shared = heads.size(2) // (self.n_rep + 2)
        q, k, v = heads.split([shared * self.n_rep, shared, shared], 2)
        if self.q_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if positions is None:
            positions = torch.arange(x.size(1), device=x.device)[None]
        q, k = rope(q, k, positions, frequencies, impl=self.impl)
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        mixed = self.inner_attention(q, k, v, scale=self.scaling, enable_gqa=self.enable_gqa)
        return self.wo(mixed.transpose(1, 2).flatten(2))


class TunedFeedForward(FeedForward):
    impl: Impl

    def forward(self, x: Tensor) -> Any:
        return self.w2(swiglu(_project(x, self.w1, self.w3), impl=self.impl))


def _project(x: Tensor, *layers: nn.Linear) -> Tensor:
    """One matmul for several layers. Joining their weights costs far less than joining their outputs."""
    weight = torch.cat([local(layer.weight) for layer in layers])
    bias = None if layers[0].bias is None else torch.cat([local(layer.bias) for layer in layers])
    return linear(local(x), weight, bias)


_TUNED: dict[type, type] = {nn.RMSNorm: TunedNorm, Attention: TunedAttention, FeedForward: TunedFeedForward}


class KernelConverter:
    def __init__(self, impl: Impl, job_config: Any, parallel_dims: Any) -> None:
        self._impl = impl

    def convert(self, model: Decoder) -> None:
        model.rotary_table = False
        for module in model.modules():
            if tuned := _TUNED.get(type(module)):
                module.__class__, module.impl = tuned, self._impl

    def post_optimizer_hook(self, model: Any) -> None:
        """The kernels keep nothing between steps."""
