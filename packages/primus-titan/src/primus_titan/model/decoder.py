"""TorchTitan's Qwen3 model, widened to every shape that the adapter supports.

Of TorchTitan's models it is the one with transformers' rotary layout and a free head width. Without its
head norms it is Llama, and with biases Qwen2. Its layers also take TorchTitan's experts and latent attention.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torchtitan.models.deepseek_v3.model.args import DeepSeekV3ModelArgs
from torchtitan.models.deepseek_v3.model.model import Attention as LatentAttention
from torchtitan.models.qwen3.model.args import Qwen3ModelArgs
from torchtitan.models.qwen3.model.model import Qwen3Model

from primus_core.backend import Model
from primus_core.training import rotary_frequencies
from primus_titan.config.layout import padded_vocabulary
from primus_titan.model.experts import Mixture

# What TorchTitan's initialiser gives a layer's matrices, before it scales some down with depth.
_TITAN_STD = 0.02


def model_args(model: Model) -> Qwen3ModelArgs:
    return Qwen3ModelArgs(
        dim=model.hidden_size,
        n_layers=model.num_layers,
        n_heads=model.num_heads,
        n_kv_heads=model.num_kv_heads,
        head_dim=model.head_dim,
        hidden_dim=model.ffn_hidden_size,
        vocab_size=padded_vocabulary(model),
        norm_eps=model.norm_eps,
        rope_theta=model.rope_theta,
        qk_norm=model.qk_norm,
        max_seq_len=model.max_positions,
    )


class Decoder(Qwen3Model):
    """The whole model or one stage of it. It ends at the final norm, and the loss applies `head`."""

    output: nn.Linear | None
    rope_cache: Tensor
    rotary_table = True
    """Whether the layers take a table of cosines and sines, or the frequencies themselves."""

    def __init__(self, args: Qwen3ModelArgs, description: Model, most_segments: int = 1) -> None:
        self.description, self.most_segments = description, most_segments
        super().__init__(args)
        if description.tie_embeddings:
            self.output = None
        for number, layer in enumerate(self.layers.values()):
            _adapt_attention(layer, description, number)
            if description.has_experts(number):
                del layer.feed_forward
                layer.moe_enabled, layer.moe = True, Mixture(description)

    @property
    def head(self) -> Tensor:
        return (self.tok_embeddings if self.output is None else self.output).weight

    def forward(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        # A later stage gets hidden states, and may hold the embedding only as its tied head.
        hidden = tokens if tokens.is_floating_point() else self.tok_embeddings(tokens)
        offsets = self._offsets(positions) if positions is not None and self.most_segments > 1 else {}
        for layer in self.layers.values():
            hidden = layer(
                hidden,
                self.rope_cache,
                offsets[layer.attention.mixer == "chunked"] if offsets else None,
                positions,
            )
        if self.norm is not None:
            hidden = self.norm(hidden)
        return hidden.to_local() if isinstance(hidden, DTensor) else hidden

    def _offsets(self, positions: Tensor) -> dict[bool, Tensor]:
        """Where the samples start in the rows end to end, and under True where their chunks do.

        Empty samples at the end keep the shape fixed, so nothing waits for the GPU or compiles again.
        """
        rows, length = positions.shape
        starts = {False: (positions == 0, self.most_segments)}
        if (window := self.description.window) and "chunked" in self.description.mixers:
            starts[True] = positions % window == 0, self.most_segments + length // window
        return {
            chunked: torch.searchsorted(
                first.flatten().cumsum(0),
                torch.arange(1, rows * most + 2, device=first.device),
                out_int32=True,
            )
            for chunked, (first, most) in starts.items()
        }

    def init_weights(self, buffer_device: Any = None) -> None:
        """The trainer calls this before it knows whether weights are given, so it fills only the buffers."""
        with self.rope_cache.device:
            self.rope_cache = self._precompute_rope_cache()
        for buffer in self.layers.buffers():
            buffer.zero_()

    @torch.no_grad()
    def draw_weights(self) -> None:
        """TorchTitan's own initialiser, with the layers' matrices and a tied embedding scaled to `model.init_std`."""
        super().init_weights()
        if self.description.tie_embeddings and self.tok_embeddings is not None:
            # Drawn at 1, it would make each token predict itself.
            self.tok_embeddings.weight.mul_(self.description.init_std)
        for name, weight in self.layers.named_parameters():
            if name.endswith(("bias", "sinks")):
                weight.zero_()
            elif weight.ndim > 1:
                weight.mul_(self.description.init_std / _TITAN_STD)

    def _precompute_rope_cache(self) -> Tensor:
        frequencies = torch.tensor(rotary_frequencies(self.description))
        angles = torch.outer(torch.arange(self.model_args.max_seq_len).float(), frequencies)
        if self.description.latent_attention:
            return torch.polar(torch.ones_like(angles), angles)
        if self.rotary_table:
            return torch.cat([angles.cos(), angles.cos(), angles.sin(), angles.sin()], -1)
        return frequencies


def _adapt_attention(layer: Any, model: Model, number: int) -> None:
    if latent := model.latent_attention:
        args = DeepSeekV3ModelArgs(
            dim=model.hidden_size,
            n_heads=model.num_heads,
            norm_eps=1e-6,  # transformers fixes this for the latents, whatever the other norms have
            q_lora_rank=latent.q_rank or 0,
            kv_lora_rank=latent.kv_rank,
            qk_nope_head_dim=model.head_dim,
            qk_rope_head_dim=latent.rope_dim,
            v_head_dim=latent.value_dim,
        )
        layer.attention = LatentAttention(args)
        layer.attention.softmax_scale = model.attention_scale
        return
    attention = layer.attention
    attention.description, attention.mixer, attention.scaling = (
        model,
        model.mixer(number),
        model.attention_scale,
    )
    attention.sinks = nn.Parameter(torch.empty(model.num_heads)) if model.attention_sinks else None
    for linear in [attention.wq, attention.wk, attention.wv] * model.qkv_bias + [
        attention.wo
    ] * model.output_bias:
        linear.bias = nn.Parameter(torch.empty(linear.out_features))
