"""Kimi Delta Attention. Its kernels are batch-first."""

import torch
from torch import Tensor

from primus_kernels import causal_conv1d, kimi_delta_attention
from primus_kernels.layers.head_split import HeadSplit
from primus_kernels.layers.host import Scope
from primus_kernels.layers.linear import Linear
from primus_kernels.layers.micro_batch import MicroBatch
from primus_kernels.layers.norm import RMSNorm


class KDA:
    def __init__(self, scope: Scope, *, heads: int, key_dim: int, value_dim: int, conv_width: int) -> None:
        self._host, self._heads, hidden = scope.host, heads, scope.host.hidden_size
        split = self._split = HeadSplit(scope.host)
        self._convolved = [
            (
                Linear(scope, {f"{name}_proj": heads * width}, hidden, "column"),
                split.parameter(scope, f"{name}_conv1d.weight", [(heads, width)], 1, conv_width),
            )
            for name, width in (("q", key_dim), ("k", key_dim), ("v", value_dim))
        ]
        self._gates = [
            (
                Linear(scope, {f"{name}_a_proj": value_dim}, hidden, "none"),
                Linear(scope, {f"{name}_b_proj": heads * width}, value_dim, "column"),
            )
            for name, width in (("f", key_dim), ("g", value_dim))
        ]
        self._beta = Linear(scope, {"b_proj": heads}, hidden, "column")
        self._log_rate = split.parameter(scope, "A_log", [(heads, 1)])
        self._bias = split.parameter(scope, "dt_bias", [(heads, key_dim)])
        self._norm = RMSNorm(scope / "o_norm", value_dim)
        self._output = Linear(scope, {"o_proj": hidden}, heads * value_dim, "row")

    def __call__(self, x: Tensor, batch: MicroBatch) -> Tensor:
        impl, heads = self._host.impl, (self._split.own(self._heads), -1)
        q, k, v = (
            causal_conv1d(self._own(linear(x)), weight().squeeze(1), cu_seqlens=batch.offsets, impl=impl)
            for linear, weight in self._convolved
        )
        forget, gate = (up(down(x)) for down, up in self._gates)
        q, k, v, a = (torch.unflatten(each, -1, heads) for each in (q, k, v, self._own(forget)))
        b, bias = self._own(self._beta(x)), self._bias().view(heads)
        mixed = kimi_delta_attention(
            q, k, v, a, b, self._log_rate(), bias, cu_seqlens=batch.offsets, impl=impl
        )
        normed = self._split.to_tokens(self._norm(mixed.transpose(0, 1)).flatten(2))
        return self._output(normed * gate.sigmoid())

    def _own(self, projected: Tensor) -> Tensor:
        """This rank's heads over the whole row, batch-first."""
        width = projected.size(-1) * self._host.tensor.size // self._heads
        return self._split.to_heads(projected, [(self._heads, width)]).transpose(0, 1)
