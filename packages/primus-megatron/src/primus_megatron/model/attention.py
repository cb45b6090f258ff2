"""Self-attention: one kernel from the fused projection to rotated heads, then PyTorch's SDPA."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from megatron.core.utils import ensure_params_ready
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from primus_core.backend import ConfigError
from primus_kernels import split_qkv_rope
from primus_megatron.model.context import gather_context, query_pieces
from primus_megatron.model.kernels import kernel_impl

# Fastest first: the name, the variable that allows it, and whether it takes these inputs.
_BACKENDS: dict[SDPBackend, tuple[str, str, Callable[[cuda.SDPAParams], bool]]] = {
    SDPBackend.CUDNN_ATTENTION: ("cudnn", "NVTE_FUSED_ATTN", cuda.can_use_cudnn_attention),
    SDPBackend.FLASH_ATTENTION: ("flash", "NVTE_FLASH_ATTN", cuda.can_use_flash_attention),
    SDPBackend.EFFICIENT_ATTENTION: ("memory-efficient", "NVTE_FUSED_ATTN", cuda.can_use_efficient_attention),
    SDPBackend.MATH: ("unfused", "NVTE_UNFUSED_ATTN", lambda inputs: True),
}


class RotaryAttention(SelfAttention):
    """Takes the tokens' positions where Megatron's takes a table of angles."""

    frequencies: Tensor

    def forward_pre_attn_and_core_attn(self, hidden_states: Tensor, *args: Any, **inputs: Any) -> Any:
        self._positions = inputs.pop("rotary_pos_emb")
        return super().forward_pre_attn_and_core_attn(hidden_states, *args, **inputs)

    def get_query_key_value_tensors(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        qkv, _ = self.linear_qkv(hidden_states)
        norms = [norm.weight if norm else None for norm in (self.q_layernorm, self.k_layernorm)]
        ensure_params_ready(norms)  # their modules' hooks, which wait for the gather, never run
        return split_qkv_rope(
            qkv,
            self._positions,
            self.frequencies,
            num_heads=self.num_attention_heads_per_partition,
            num_kv_heads=self.num_query_groups_per_partition,
            q_norm_weight=norms[0],
            k_norm_weight=norms[1],
            eps=self.config.layernorm_epsilon,
            impl=kernel_impl(),
        )


class CausalAttention(torch.nn.Module):
    """From [sequence, batch, heads, width] to [sequence, batch, heads * width]."""

    def __init__(
        self, config: TransformerConfig, softmax_scale: float | None, pg_collection: Any, **unused: Any
    ) -> None:
        super().__init__()
        self.config, self.scale, self.context_group = config, softmax_scale, pg_collection.cp
        self.choice: tuple[str, str] | None = None
        """The backend that runs, and why."""
        self._backend: SDPBackend | None = None

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.context_group.size() == 1:
            return self._attend(query, key, value)
        key, value = gather_context(key, self.context_group), gather_context(value, self.context_group)
        pieces = query_pieces(query, self.context_group)
        return torch.cat([self._attend(piece, key[:end], value[:end]) for piece, end in pieces])

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The queries are the last of the keys' tokens."""
        q, k, v = (each.permute(1, 2, 0, 3) for each in (query, key, value))
        dropout = self.config.attention_dropout if self.training else 0.0
        self._backend = self._backend or self._choose(q, k, v, dropout)
        if self._backend == SDPBackend.EFFICIENT_ATTENTION:
            k, v = (each.repeat_interleave(q.size(1) // k.size(1), 1) for each in (k, v))
        mask = None if len(query) == len(key) else causal_lower_right(len(query), len(key))
        # Each tensor-parallel rank must drop other weights than its neighbours do.
        rng = (
            get_cuda_rng_tracker().fork() if dropout and not self.config.sequence_parallel else nullcontext()
        )
        with sdpa_kernel(self._backend), rng:
            output = scaled_dot_product_attention(
                q,
                k,
                v,
                mask,
                dropout,
                is_causal=mask is None,
                scale=self.scale,
                enable_gqa=q.size(1) != k.size(1),
            )
        return output.permute(2, 0, 1, 3).flatten(2)

    def _choose(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> SDPBackend:
        asked = self.config.attention_backend.name
        if not q.is_cuda:
            unfused = asked == "unfused" or dropout > 0
            self.choice = "unfused" if unfused else "cpu-flash", f"attention_backend is {asked}, on a CPU"
            return SDPBackend.MATH if unfused else SDPBackend.FLASH_ATTENTION
        for backend, (name, variable, takes) in _BACKENDS.items():
            # The memory-efficient kernel gets repeated keys, and cuDNN's has no causal mask for a short query.
            keys = (q, q) if backend == SDPBackend.EFFICIENT_ATTENTION else (k, v)
            split = backend == SDPBackend.CUDNN_ATTENTION and self.context_group.size() > 1
            inputs = cuda.SDPAParams(
                q, *keys, None, dropout, q.size(2) == k.size(2), q.size(1) != keys[0].size(1)
            )
            if os.environ[variable] != "0" and not split and takes(inputs):
                self.choice = name, f"the fastest that attention_backend {asked} allows for these inputs"
                return backend
        raise ConfigError(
            f"attention_backend {asked} has no kernel for {q.dtype} with heads of width {q.size(3)} on this GPU. "
            "Use auto."
        )
