"""DeepSeek's multi-head latent attention."""

from typing import Any

import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import Tensor

from primus_core.backend import Model
from primus_kernels import rope
from primus_megatron.model.kernels import kernel_impl
from primus_megatron.model.layer import RMSNorm
from primus_megatron.model.low_rank import project
from primus_megatron.model.parameters import column, parameter, row
from primus_megatron.model.softmax import CausalAttention

_LATENT_EPS = 1e-6  # fixed by the architecture, whatever the other norms use


class LatentAttention(MegatronModule):
    """The small projections into the latents are whole on every rank, and the heads are split."""

    frequencies: Tensor

    def __init__(
        self, model: Model, config: TransformerConfig, layer_number: int, pg_collection: Any, **unused: Any
    ) -> None:
        super().__init__(config)
        assert model.latent_attention
        latent = self.latent = model.latent_attention
        group = self.tp_group = pg_collection.tp
        hidden, heads, self.plain_dim = model.hidden_size, model.num_heads, model.head_dim
        self.q_down = parameter(config, latent.q_rank, hidden) if latent.q_rank else None
        self.q_norm = RMSNorm(config, latent.q_rank, _LATENT_EPS) if latent.q_rank else None
        self.linear_q_up = column(
            config, group, latent.q_rank or hidden, heads * (model.head_dim + latent.rope_dim)
        )
        self.kv_down = parameter(config, latent.kv_rank + latent.rope_dim, hidden)
        self.kv_norm = RMSNorm(config, latent.kv_rank, _LATENT_EPS)
        self.linear_kv_up = column(config, group, latent.kv_rank, heads * (model.head_dim + latent.value_dim))
        self.core_attention = CausalAttention(model, config, layer_number, pg_collection)
        self.linear_proj = row(config, group, heads * latent.value_dim, hidden)

    def forward(
        self, hidden_states: Tensor, rotary_pos_emb: Tensor, packed_seq_params: Any, **unused: Any
    ) -> Any:
        latent, plain = self.latent, self.plain_dim
        queried = (
            self.q_norm(project(hidden_states, self.q_down))
            if self.q_norm and self.q_down is not None
            else hidden_states
        )
        q = self.linear_q_up(queried)[0].unflatten(-1, (-1, plain + latent.rope_dim))
        compressed, k_rotated = project(hidden_states, self.kv_down).split(
            [latent.kv_rank, latent.rope_dim], -1
        )
        kv = self.linear_kv_up(self.kv_norm(compressed))[0].unflatten(-1, (-1, plain + latent.value_dim))
        if self.tp_group.size() > 1:
            k_rotated = gather_from_sequence_parallel_region(k_rotated.contiguous(), group=self.tp_group)
        q_rotated, k_rotated = rope(
            _halves(q[..., plain:]), _halves(k_rotated[:, :, None]), rotary_pos_emb, self.frequencies,
            layout="sbhd", impl=kernel_impl(),
        )  # fmt: skip
        q = torch.cat([q[..., :plain], q_rotated], -1)
        k = torch.cat([kv[..., :plain], k_rotated.expand_as(q_rotated)], -1)
        return self.linear_proj(
            self.core_attention(q, k, kv[..., plain:], packed_seq_params=packed_seq_params)
        )


def _halves(pairs: Tensor) -> Tensor:
    """Neighbouring channels into the halves that the kernel rotates. A dot product does not mind the order."""
    return pairs.unflatten(-1, (-1, 2)).mT.flatten(-2)
