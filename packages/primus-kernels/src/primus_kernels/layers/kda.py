"""Kimi Delta Attention. Its kernels are batch-first."""

from torch import Tensor

from primus_kernels import causal_conv1d, kimi_delta_attention
from primus_kernels.layers.head_split import HeadSplit
from primus_kernels.layers.host import Scope
from primus_kernels.layers.linear import Linear
from primus_kernels.layers.micro_batch import MicroBatch
from primus_kernels.layers.norm import RMSNorm


class KDA:
    def __init__(self, scope: Scope, *, heads: int, head_dim: int, conv_width: int) -> None:
        self._host, self._heads, self._head_dim = scope.host, heads, head_dim
        split = self._split = HeadSplit(scope.host)
        hidden, inner = scope.host.hidden_size, heads * head_dim
        self._convolved = [
            (
                Linear(scope, {f"{each}_proj": inner}, hidden, "column"),
                split.parameter(scope, f"{each}_conv1d.weight", [(heads, head_dim)], 1, conv_width),
            )
            for each in "qkv"
        ]
        self._gates = [
            (
                Linear(scope, {f"{each}_a_proj": head_dim}, hidden, "none"),
                Linear(scope, {f"{each}_b_proj": inner}, head_dim, "column"),
            )
            for each in "fg"
        ]
        self._beta = Linear(scope, {"b_proj": heads}, hidden, "column")
        self._log_rate = split.parameter(scope, "A_log", [(heads, 1)])
        self._bias = split.parameter(scope, "dt_bias", [(heads, head_dim)])
        self._norm = RMSNorm(scope / "o_norm", head_dim)
        self._output = Linear(scope, {"o_proj": hidden}, inner, "row")

    def __call__(self, x: Tensor, batch: MicroBatch) -> Tensor:
        impl, heads = self._host.impl, (-1, self._head_dim)

        def own(projected: Tensor, width: int = self._head_dim) -> Tensor:
            return self._split.to_heads(projected, [(self._heads, width)]).transpose(0, 1)

        q, k, v = (
            causal_conv1d(own(linear(x)), weight().squeeze(1), cu_seqlens=batch.offsets, impl=impl)
            for linear, weight in self._convolved
        )
        forget, gate = (up(down(x)) for down, up in self._gates)
        mixed = kimi_delta_attention(
            *(each.unflatten(-1, heads) for each in (q, k, v, own(forget))),
            *(own(self._beta(x), 1), self._log_rate(), self._bias().view(heads)),
            cu_seqlens=batch.offsets,
            impl=impl,
        )
        return self._output(
            self._split.to_tokens(self._norm(mixed.transpose(0, 1)).flatten(2)) * gate.sigmoid()
        )
