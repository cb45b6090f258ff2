"""Grouped-query attention, with one kernel from the fused QKV projection to rotated heads."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from primus_kernels import rms_norm, split_qkv_rope
from primus_kernels.layers.host import Scope
from primus_kernels.layers.linear import Linear
from primus_kernels.layers.micro_batch import MicroBatch
from primus_kernels.layers.softmax import CoreAttention

_TEMPERATURE_SLOPE = 0.1  # Llama 4's


def fused_qkv_rows(
    heads: int, kv_heads: int, head_dim: int, gate: bool, adjacent: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Among the rows of q, k and v: the fused order, with each key-value head after its queries; and the gate's.

    In q, each head's query is followed by its gate. The first `adjacent` channels rotate with their neighbours.
    """
    q, channels = np.arange(heads * (1 + gate) * head_dim).reshape(heads, -1, head_dim), np.arange(head_dim)
    k, v = q.size + np.arange(2 * kv_heads * head_dim).reshape(2, kv_heads, 1, head_dim)
    # The kernel rotates halves. Reordering q and k alike leaves their dot products as they are.
    channels[:adjacent] = channels[:adjacent].reshape(-1, 2).T.flatten()
    queries = q[:, 0].reshape(kv_heads, -1, head_dim)
    return np.concatenate([queries[..., channels], k[..., channels], v], 1).ravel(), q[:, -1].ravel()


class Attention:
    def __init__(
        self, scope: Scope, *, heads: int, kv_heads: int, head_dim: int, scale: float, rotary: Any,
        window: int | None, chunk: int | None, temperature_span: int | None, qkv_bias: bool, output_bias: bool,
        qk_norm: str | None, gate: bool, sinks: bool,
    ) -> None:  # fmt: skip
        host = self._host = scope.host
        self._heads, self._kv_heads = heads // host.tensor.size, kv_heads // host.tensor.size
        self._head_dim, self._qk_norm, self._temperature_span = head_dim, qk_norm, temperature_span
        frequencies = rotary.frequencies if rotary else (0.0,) * (head_dim // 2)
        self._frequencies = torch.tensor(frequencies, dtype=torch.float32, device=host.device)
        self._sections = rotary and rotary.sections
        adjacent = 2 * len(frequencies) if rotary and rotary.adjacent else host.stored_adjacent
        order, gates = fused_qkv_rows(heads, kv_heads, head_dim, gate, adjacent)
        reorders = adjacent and not host.stored_adjacent
        self._channels = torch.as_tensor(order[:head_dim], device=host.device) if reorders else None
        hidden, queries, keys = host.hidden_size, heads * (1 + gate) * head_dim, kv_heads * head_dim
        parts = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self._output_bias = scope.parameter("o_proj.bias", hidden) if output_bias else None
        learnt = scope.parameter("sinks", heads, split="column") if sinks else None
        self._core = CoreAttention(scope, (heads, kv_heads, head_dim, head_dim), scale, window, chunk, learnt)
        self._output = Linear(scope, {"o_proj": hidden}, heads * head_dim, "row")
        self._qkv = Linear(scope, parts, hidden, "column", order=order, bias=qkv_bias)
        self._norms = [scope.parameter(f"{each}_norm.weight", head_dim) for each in "qk" if qk_norm == "rms"]
        self._gate = None
        if gate:
            self._gate = Linear(scope, {"q_proj": queries}, hidden, "column", order=gates, bias=qkv_bias)

    def __call__(self, x: Tensor, batch: MicroBatch) -> Tensor:
        mixed = self._core(*self._rotated(self._qkv(x), batch.positions), batch)
        if self._gate:
            mixed = mixed * self._gate(x).sigmoid()
        output = self._output(mixed)
        return output + self._output_bias() if self._output_bias else output

    def _rotated(self, qkv: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        host, norms = self._host, self._norm_weights(qkv)
        if self._norms and host.splits_backward:
            groups = qkv.unflatten(-1, (self._kv_heads, -1, self._head_dim))
            *normed, v = groups.split([self._heads // self._kv_heads, 1, 1], -2)
            normed = [
                rms_norm(x, w, eps=host.norm_eps, impl=host.impl) for x, w in zip(normed, norms, strict=True)
            ]
            qkv, norms = torch.cat([*normed, v], -2).flatten(2), []
        q, k, v = split_qkv_rope(
            qkv,
            positions.expand(3, -1, -1) if self._sections else positions,
            self._frequencies,
            num_heads=self._heads,
            num_kv_heads=self._kv_heads,
            q_norm_weight=norms[0] if norms else None,
            k_norm_weight=norms[1] if norms else None,
            eps=host.norm_eps,
            sections=self._sections,
            interleaved=self._sections is not None,
            impl=host.impl,
        )
        if self._temperature_span:
            temperature = 1 + _TEMPERATURE_SLOPE * ((positions.T + 1) // self._temperature_span).log1p()
            q = (q * temperature[:, :, None, None]).to(q.dtype)
        return q, k, v

    def _norm_weights(self, like: Tensor) -> list[Tensor]:
        if self._qk_norm == "l2":
            return [like.new_ones(self._head_dim)] * 2
        weights = [each() if self._channels is None else each()[self._channels] for each in self._norms]
        return [each.float() + 1 for each in weights] if self._host.zero_centered_norms else weights
