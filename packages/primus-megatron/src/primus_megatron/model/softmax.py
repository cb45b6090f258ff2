"""Causal softmax attention: our kernel on Hopper, for a window, sinks and what PyTorch's refuse, and else those."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from inspect import signature
from typing import Any

import torch
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from primus_core.backend import ConfigError, Model
from primus_kernels import attention, has_hopper_attention
from primus_megatron.model.context import gather_context, query_pieces
from primus_megatron.model.kernels import kernel_impl
from primus_megatron.model.parameters import parameter
from primus_megatron.model.samples import Samples, Spans

# Fastest first: the name, the variable that allows it, and whether it takes these inputs.
_BACKENDS: dict[SDPBackend, tuple[str, str, Callable[[cuda.SDPAParams], bool]]] = {
    SDPBackend.CUDNN_ATTENTION: ("cudnn", "NVTE_FUSED_ATTN", cuda.can_use_cudnn_attention),
    SDPBackend.FLASH_ATTENTION: ("flash", "NVTE_FLASH_ATTN", cuda.can_use_flash_attention),
    SDPBackend.EFFICIENT_ATTENTION: ("memory-efficient", "NVTE_FUSED_ATTN", cuda.can_use_efficient_attention),
    SDPBackend.MATH: ("unfused", "NVTE_UNFUSED_ATTN", lambda inputs: True),
}
# From torch 2.12 on, GQA must be asked for. Before that there is no such argument.
_VARLEN_GQA: Any = {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}


class CausalAttention(torch.nn.Module):
    """From [sequence, batch, heads, width] to [sequence, batch, heads * width]."""

    def __init__(
        self, model: Model, config: TransformerConfig, layer_number: int, pg_collection: Any, **unused: Any
    ) -> None:
        super().__init__()
        self.config, self.scale = config, model.attention_scale
        self.tp_group, self.context_group = pg_collection.tp, pg_collection.cp
        mixer = model.mixer(layer_number - 1)
        self.window = model.window if mixer == "sliding" else None
        self.chunk = model.window if mixer == "chunked" else None
        split = {
            "tensor_model_parallel": True,
            "partition_dim": 0,
            "partition_stride": 1,
            "sequence_parallel": False,
        }
        self.sinks = (
            parameter(config, model.num_heads // self.tp_group.size(), **split)
            if model.attention_sinks
            else None
        )
        self.choice: tuple[str, str] | None = None
        """The SDPA backend that runs, and why."""
        self._backend: SDPBackend | None = None
        self._packed: str | None = None

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *args: Any,
        packed_seq_params: Samples | None,
        **kwargs: Any,
    ) -> Tensor:
        if packed_seq_params and (
            spans := packed_seq_params.chunks if self.chunk else packed_seq_params.spans
        ):
            return self._attend_packed(query, key, value, spans)
        if self.context_group.size() > 1:
            key, value = gather_context(key, self.context_group), gather_context(value, self.context_group)
            pieces = query_pieces(query, self.context_group)
            return torch.cat([self._attend(piece, key[:end], value[:end]) for piece, end in pieces])
        if self.chunk and self.chunk < len(query):
            return torch.cat(
                list(map(self._attend, *(each.split(self.chunk) for each in (query, key, value))))
            )
        return self._attend(query, key, value)

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: Any) -> Any:
        groups = {"tp_group": self.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        return make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True), prefix, {"sinks": 0}, sharded_offsets, **groups
        )

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The queries are the last of the keys' tokens."""
        dropout = self.config.attention_dropout if self.training else 0.0
        free = self.config.attention_backend.name == "auto" and not dropout and kernel_impl() != "reference"
        if self.window or self.sinks is not None or (free and has_hopper_attention(query, value)):
            options: dict[str, Any] = {"scale": self.scale, "window": self.window, "sinks": self.sinks}
            return attention(query, key, value, **options, sequence_first=True, impl=kernel_impl()).flatten(2)
        q, k, v = (each.permute(1, 2, 0, 3) for each in (query, key, value))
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

    def _attend_packed(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans) -> Tensor:
        self._packed = self._packed or self._choose_packed(query, key, value)
        if self._packed == "each":
            return torch.cat(
                list(map(self._attend, *(each.split(spans.sizes) for each in (query, key, value))))
            )
        q, k, v = (each.squeeze(1) for each in (query, key, value))
        if self._packed == "flash":
            bounds = spans.offsets, spans.offsets, max(spans.sizes), max(spans.sizes)
            output: Any = varlen_attn(q, k, v, *bounds, scale=self.scale, window_size=(-1, 0), **_VARLEN_GQA)
        else:
            output = attention(
                *(q[None], k[None], v[None]),
                scale=self.scale,
                window=self.window,
                sinks=self.sinks,
                cu_seqlens=spans.offsets,
                impl=kernel_impl(),
            )
        return output.reshape(len(query), 1, -1)

    def _choose_packed(self, query: Tensor, key: Tensor, value: Tensor) -> str:
        """PyTorch's variable-length flash kernel, ours, or one call for each sample."""
        asked, plain = self.config.attention_backend.name, not self.window and self.sinks is None
        if (plain and asked == "unfused") or (not query.is_cuda and kernel_impl() != "triton"):
            return "each"
        if not (plain and query.is_cuda):
            return "kernel"
        q, k, v = (each.permute(1, 2, 0, 3) for each in (query, key, value))
        takes = cuda.can_use_flash_attention(
            cuda.SDPAParams(q, k, v, None, 0.0, True, q.size(1) != k.size(1))
        )
        # PyTorch's predates Hopper's matrix instructions, and takes at least half as long again as ours there.
        hopper = not torch.version.hip and torch.cuda.get_device_capability(q.device)[0] == 9
        ours = self.config.deterministic_mode or (hopper and kernel_impl() != "reference")
        allowed = os.environ["NVTE_FLASH_ATTN"] != "0" and (asked == "flash" or not ours)
        if allowed and takes and q.size(3) % 8 == 0:
            self.choice = "flash-varlen", f"attention_backend is {asked}, and the rows are packed"
            return "flash"
        if asked == "flash":
            raise self._no_kernel(q)
        return "kernel"

    def _choose(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> SDPBackend:
        asked = self.config.attention_backend.name
        if not q.is_cuda:
            unfused = asked == "unfused" or dropout > 0 or q.size(3) != v.size(3)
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
        raise self._no_kernel(q)

    def _no_kernel(self, q: Tensor) -> ConfigError:
        asked = self.config.attention_backend.name
        return ConfigError(
            f"attention_backend {asked} has no kernel for {q.dtype} with heads of width {q.size(3)} on this GPU. "
            "Use auto."
        )
