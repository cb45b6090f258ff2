"""The tuned attention layer. It also has gpt-oss's and Llama 4's forms, which TorchTitan runs only on flex."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm
from torchtitan.models.qwen3.model.model import Attention

from primus_core.backend import Model
from primus_kernels import attention, has_hopper_attention, rope, split_qkv_rope
from primus_titan.model.context import GatheredAttention
from primus_titan.model.joined import summed_linear
from primus_titan.model.shards import Impl, local
from primus_titan.model.sums import Sums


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
        return self.wo(self._mixed(*self._placed(q, k, positions, frequencies), v, offsets))

    def _mixed(self, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor | None) -> Any:
        if offsets is not None:
            return self._attend_packed(q, k, v, offsets).reshape(*q.shape[:2], -1)
        return self._attend(*(each.transpose(1, 2) for each in (q, k, v))).transpose(1, 2).flatten(2)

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
        whole = not isinstance(self.inner_attention, GatheredAttention)
        faster = whole and self.impl != "reference" and has_hopper_attention(q, v)
        if window is None and self.sinks is None and not faster:
            return self.inner_attention(q, k, v, scale=self.scaling, enable_gqa=self.enable_gqa)
        sinks = None if self.sinks is None else local(self.sinks)
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        return attention(q, k, v, scale=self.scaling, window=window, sinks=sinks, impl=self.impl).transpose(
            1, 2
        )


def can_join(model: Model) -> bool:
    unusual = model.rope_adjacent or model.qk_l2_norm or "unrotated" in model.mixers
    return not (unusual or model.qkv_bias or model.output_bias)


class JoinedAttention(TunedAttention):
    """One matmul for the queries, keys and values, and one kernel for their split, norms and rotation."""

    sums: Sums

    def forward(
        self, x: Tensor, frequencies: Tensor, offsets: Tensor | None, positions: Tensor | None
    ) -> Any:
        weights = self.wq.weight, self.wk.weight, self.wv.weight
        if positions is None:
            positions = torch.arange(x.size(1), device=x.device)[None]
        q, k, v = split_qkv_rope(
            summed_linear(x, *weights, groups=self.n_kv_heads, sums=self.sums),
            positions.expand(
                len(x), -1
            ).T,  # the kernel takes the rows for the sequence, which changes nothing
            frequencies,
            num_heads=self.n_heads,
            num_kv_heads=self.n_kv_heads,
            q_norm_weight=self.q_norm and self.q_norm.weight,
            k_norm_weight=self.k_norm and self.k_norm.weight,
            eps=self.description.norm_eps,
            impl=self.impl,
        )
        return summed_linear(self._mixed(q, k, v, offsets), self.wo.weight, sums=self.sums)
