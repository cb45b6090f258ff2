"""The tuned attention layer. It also has gpt-oss's and Llama 4's forms, which TorchTitan runs only on flex."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm
from torchtitan.models.qwen3.model.model import Attention

from primus_core.backend import Model
from primus_kernels import attention, rope
from primus_titan.model.shards import Impl, local


class TunedAttention(Attention):
    impl: Impl
    description: Model
    mixer: str
    sinks: Tensor | None

    def forward(
        self, x: Tensor, frequencies: Tensor, offsets: Tensor | None, positions: Tensor | None
    ) -> Any:
        q, k, v = (each(x).unflatten(-1, (-1, self.head_dim)) for each in (self.wq, self.wk, self.wv))
        if self.q_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if positions is None:
            positions = torch.arange(x.size(1), device=x.device)[None]
        q, k = self._placed(q, k, positions, frequencies)
        if offsets is not None:
            return self.wo(self._attend_packed(q, k, v, offsets).reshape(*q.shape[:2], -1))
        return self.wo(self._attend(*(each.transpose(1, 2) for each in (q, k, v))).transpose(1, 2).flatten(2))

    def _placed(self, q: Tensor, k: Tensor, positions: Tensor, frequencies: Tensor) -> tuple[Tensor, Tensor]:
        model = self.description
        if self.mixer == "unrotated":
            assert model.window
            sharper = 1 + 0.1 * ((positions + 1) // model.window).log1p()
            return (q * sharper[..., None, None]).to(q.dtype), k
        if model.rope_adjacent:  # into halves: a dot product is the same in any order of the channels
            q, k = (torch.cat([each[..., 0::2], each[..., 1::2]], -1) for each in (q, k))
        q, k = rope(q, k, positions, frequencies, impl=self.impl)
        if model.qk_l2_norm:
            q, k = (rms_norm(each, [self.head_dim], eps=model.norm_eps) for each in (q, k))
        return q, k

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Any:
        """On [batch, heads, tokens, width]."""
        window = self.description.window
        if self.mixer == "chunked":
            chunks = zip(*(each.split(window, 2) for each in (q, k, v)), strict=True)
            return torch.cat([self._softmax(q, k, v, None) for q, k, v in chunks], 2)
        return self._softmax(q, k, v, window if self.mixer == "sliding" else None)

    def _attend_packed(self, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> Tensor:
        """On [batch, tokens, heads, width]. `offsets` count through the rows end to end."""
        window = self.description.window if self.mixer == "sliding" else None
        q, k, v = (each.flatten(0, 1)[None] for each in (q, k, v))
        if q.is_cuda or self.impl == "triton":
            sinks = None if self.sinks is None else local(self.sinks)
            return attention(
                q, k, v, scale=self.scaling, window=window, sinks=sinks, cu_seqlens=offsets, impl=self.impl
            )
        # The kernel's reference would build one score matrix for all the samples.
        sizes = [size for size in offsets.diff().tolist() if size]
        samples = zip(*(each.transpose(1, 2).split(sizes, 2) for each in (q, k, v)), strict=True)
        return torch.cat([self._softmax(q, k, v, window) for q, k, v in samples], 2).transpose(1, 2)

    def _softmax(self, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Any:
        if window is None and self.sinks is None:
            return self.inner_attention(q, k, v, scale=self.scaling, enable_gqa=self.enable_gqa)
        sinks = None if self.sinks is None else local(self.sinks)
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        return attention(q, k, v, scale=self.scaling, window=window, sinks=sinks, impl=self.impl).transpose(
            1, 2
        )
