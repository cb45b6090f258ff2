"""DeepSeek's multi-head latent attention."""

from typing import Any

import torch
from torch import Tensor

from primus_kernels import rope
from primus_kernels.layers.host import Scope
from primus_kernels.layers.linear import Linear
from primus_kernels.layers.micro_batch import MicroBatch
from primus_kernels.layers.norm import RMSNorm
from primus_kernels.layers.softmax import CoreAttention

_LATENT_EPS = 1e-6  # fixed by the architecture, whatever the other norms use


class MLA:
    """The small projections into the latents are whole on every rank, and the heads are split."""

    def __init__(
        self, scope: Scope, *, heads: int, nope_dim: int, value_dim: int, q_rank: int | None, kv_rank: int,
        scale: float, rotary: Any, rotated: bool,
    ) -> None:  # fmt: skip
        host = self._host = scope.host
        hidden, rope_dim = host.hidden_size, 2 * len(rotary.frequencies)
        frequencies = rotary.frequencies if rotated else (0.0,) * len(rotary.frequencies)
        self._frequencies = torch.tensor(frequencies, dtype=torch.float32, device=host.device)
        self._widths, key_dim = (nope_dim, rope_dim, value_dim, kv_rank), nope_dim + rope_dim
        self._q_down = Linear(scope, {"q_a_proj": q_rank}, hidden, "none") if q_rank else None
        self._kv_down = Linear(scope, {"kv_a_proj_with_mqa": kv_rank + rope_dim}, hidden, "none")
        if q_rank:
            self._q_norm = RMSNorm(scope / "q_a_layernorm", q_rank, _LATENT_EPS)
        self._q_up = Linear(
            scope, {"q_b_proj" if q_rank else "q_proj": heads * key_dim}, q_rank or hidden, "column"
        )
        self._kv_norm = RMSNorm(scope / "kv_a_layernorm", kv_rank, _LATENT_EPS)
        self._kv_up = Linear(scope, {"kv_b_proj": heads * (nope_dim + value_dim)}, kv_rank, "column")
        self._core = CoreAttention(scope, (heads, heads, key_dim, value_dim), scale)
        self._output = Linear(scope, {"o_proj": hidden}, heads * value_dim, "row")

    def __call__(self, x: Tensor, batch: MicroBatch) -> Tensor:
        nope_dim, rope_dim, value_dim, kv_rank = self._widths
        q = self._q_up(self._q_norm(self._q_down(x)) if self._q_down else x).unflatten(
            -1, (-1, nope_dim + rope_dim)
        )
        compressed, k_rotated = self._kv_down(x).split([kv_rank, rope_dim], -1)
        kv = self._kv_up(self._kv_norm(compressed)).unflatten(-1, (-1, nope_dim + value_dim))
        k_rotated = self._host.tensor.all_gather(k_rotated)
        q_rotated, k_rotated = rope(
            _halves(q[..., nope_dim:]), _halves(k_rotated[:, :, None]), batch.positions, self._frequencies,
            layout="sbhd", impl=self._host.impl,
        )  # fmt: skip
        q = torch.cat([q[..., :nope_dim], q_rotated], -1)
        k = torch.cat([kv[..., :nope_dim], k_rotated.expand_as(q_rotated)], -1)
        return self._output(self._core(q, k, kv[..., nope_dim:], batch))


def _halves(pairs: Tensor) -> Tensor:
    """Neighbouring channels into the halves that the kernel rotates. A dot product does not mind the order."""
    return pairs.unflatten(-1, (-1, 2)).mT.flatten(-2)
