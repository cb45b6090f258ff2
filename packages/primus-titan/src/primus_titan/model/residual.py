"""Layers that leave each residual add to the norm that follows it, which does both in one pass."""

from typing import Any

from torch import Tensor, nn
from torchtitan.models.qwen3.model.model import TransformerBlock

from primus_kernels import add_rms_norm
from primus_titan.model.shards import Impl

type Stream = Tensor | tuple[Tensor, Tensor]
"""The residual stream, or the last branch and the stream that it has yet to join."""


class AddingNorm(nn.RMSNorm):
    """The final norm, after such layers."""

    impl: Impl

    def forward(self, x: Any) -> Tensor:
        return _normed(self, x)[0]


class FusedBlock(TransformerBlock):
    def forward(self, x: Stream, *places: Any) -> Stream:
        normed, stream = _normed(self.attention_norm, x)
        normed, stream = _normed(self.ffn_norm, (self.attention(normed, *places), stream))
        return (self.moe if self.moe_enabled else self.feed_forward)(normed), stream


def _normed(norm: Any, x: Stream) -> tuple[Tensor, Tensor]:
    if isinstance(x, Tensor):
        return norm(x), x
    return add_rms_norm(*x, norm.weight, eps=norm.eps, impl=norm.impl)
