"""Self-attention, with one kernel from the fused projection to rotated heads."""

from typing import Any

import torch
from megatron.core.transformer.attention import SelfAttention
from megatron.core.utils import ensure_params_ready
from torch import Tensor

from primus_core.backend import Model
from primus_kernels import split_qkv_rope
from primus_megatron.model.kernels import kernel_impl
from primus_megatron.model.parameters import column, parameter

_TEMPERATURE_SLOPE = 0.1  # Llama 4's, for layers with no rotation


class RotaryAttention(SelfAttention):
    """Takes the tokens' positions where Megatron's takes a table of angles."""

    frequencies: Tensor

    def __init__(self, model: Model, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.description, self.rotates = model, model.mixer(self.layer_number - 1) != "unrotated"
        self.linear_gate = None
        if model.attention_gate:
            self.linear_gate = column(
                self.config, self.tp_group, model.hidden_size, self.query_projection_size, bias=model.qkv_bias
            )
        self.output_bias = parameter(self.config, model.hidden_size) if model.output_bias else None

    def forward(
        self, hidden_states: Tensor, attention_mask: None, rotary_pos_emb: Tensor, **inputs: Any
    ) -> Any:
        self._positions = rotary_pos_emb
        mixed = self.forward_pre_attn_and_core_attn(hidden_states, attention_mask, **inputs)
        if self.linear_gate:
            mixed = mixed * self.linear_gate(hidden_states)[0].sigmoid()
        return self.forward_post_core_attn(mixed)[0], self.output_bias

    def get_query_key_value_tensors(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        model, positions = self.description, self._positions
        qkv, _ = self.linear_qkv(hidden_states)
        norms = [norm.weight if norm else None for norm in (self.q_layernorm, self.k_layernorm)]
        ensure_params_ready(norms)  # their modules' hooks, which wait for the gather, never run
        if model.qk_norm and model.zero_centered_norms:
            norms = [weight.float() + 1 for weight in norms if weight is not None]
        elif model.qk_l2_norm and self.rotates:
            norms = [qkv.new_ones(model.head_dim)] * 2
        q, k, v = split_qkv_rope(
            qkv,
            positions.expand(3, -1, -1) if model.rope_sections else positions,
            self.frequencies if self.rotates else torch.zeros_like(self.frequencies),
            num_heads=self.num_attention_heads_per_partition,
            num_kv_heads=self.num_query_groups_per_partition,
            q_norm_weight=norms[0],
            k_norm_weight=norms[1],
            eps=model.norm_eps,
            sections=model.rope_sections,
            interleaved=model.rope_sections is not None,
            impl=kernel_impl(),
        )
        if model.window and not self.rotates:
            temperature = 1 + _TEMPERATURE_SLOPE * ((positions.T + 1) // model.window).log1p()
            q = (q * temperature[:, :, None, None]).to(q.dtype)
        return q, k, v
