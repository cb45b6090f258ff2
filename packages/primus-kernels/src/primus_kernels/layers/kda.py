"""Kimi Delta Attention. Its kernels are batch-first, and tensor parallelism splits its heads."""

from torch import Tensor

from primus_kernels import causal_conv1d, kimi_delta_attention
from primus_kernels.layers.host import Scope
from primus_kernels.layers.linear import Linear
from primus_kernels.layers.micro_batch import MicroBatch
from primus_kernels.layers.norm import RMSNorm


class KDA:
    def __init__(self, scope: Scope, *, heads: int, head_dim: int, conv_width: int) -> None:
        self._host, self._head_dim = scope.host, head_dim
        hidden, inner = scope.host.hidden_size, heads * head_dim
        self._convolved = [
            (
                Linear(scope, {f"{each}_proj": inner}, hidden, "column"),
                scope.parameter(f"{each}_conv1d.weight", inner, 1, conv_width, split="column"),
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
        self._log_rate = scope.parameter("A_log", heads, split="column")
        self._bias = scope.parameter("dt_bias", inner, split="column")
        self._norm = RMSNorm(scope / "o_norm", head_dim)
        self._output = Linear(scope, {"o_proj": hidden}, inner, "row")

    def __call__(self, x: Tensor, batch: MicroBatch) -> Tensor:
        impl, heads = self._host.impl, (-1, self._head_dim)
        q, k, v = (
            causal_conv1d(
                linear(x).transpose(0, 1), weight().squeeze(1), cu_seqlens=batch.offsets, impl=impl
            ).unflatten(-1, heads)
            for linear, weight in self._convolved
        )
        forget, gate = (up(down(x)).unflatten(-1, heads) for down, up in self._gates)
        mixed = kimi_delta_attention(
            *(q, k, v, forget.transpose(0, 1), self._beta(x).transpose(0, 1)),
            *(self._log_rate(), self._bias().view(heads)),
            cu_seqlens=batch.offsets,
            impl=impl,
        )
        return self._output((self._norm(mixed.transpose(0, 1)) * gate.sigmoid()).flatten(2))
