"""TorchTitan's Qwen3 model, widened to every shape that the adapter supports.

Of TorchTitan's models it is the one with transformers' rotary layout and a free head width. Without its
head norms it is Llama, and with biases Qwen2.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torchtitan.models.qwen3.model.args import Qwen3ModelArgs
from torchtitan.models.qwen3.model.model import Qwen3Model

from primus_core.backend import Model
from primus_core.training import rotary_frequencies
from primus_titan.config.layout import padded_vocabulary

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

    def __init__(self, args: Qwen3ModelArgs, description: Model) -> None:
        self.description = description
        super().__init__(args)
        if description.tie_embeddings:
            self.output = None
        for layer in self.layers.values() if description.qkv_bias else ():
            for linear in (layer.attention.wq, layer.attention.wk, layer.attention.wv):
                linear.bias = nn.Parameter(torch.empty(linear.out_features))

    @property
    def head(self) -> Tensor:
        return (self.tok_embeddings if self.output is None else self.output).weight

    def forward(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        # A later stage gets hidden states, and may hold the embedding only as its tied head.
        hidden = tokens if tokens.is_floating_point() else self.tok_embeddings(tokens)
        for layer in self.layers.values():
            hidden = layer(hidden, self.rope_cache, None, positions)
        if self.norm is not None:
            hidden = self.norm(hidden)
        return hidden.to_local() if isinstance(hidden, DTensor) else hidden

    def init_weights(self, buffer_device: Any = None) -> None:
        """The trainer calls this before it knows whether weights are given, so it fills only the buffers."""
        with self.rope_cache.device:
            self.rope_cache = self._precompute_rope_cache()

    @torch.no_grad()
    def draw_weights(self) -> None:
        """TorchTitan's own initialiser, with the layers' matrices scaled to `model.init_std`."""
        super().init_weights()
        if self.description.tie_embeddings and self.tok_embeddings is not None:
            self.tok_embeddings.weight.mul_(self.description.hidden_size**-0.5)  # as its output layer is
        for name, weight in self.layers.named_parameters():
            if name.endswith("bias"):
                weight.zero_()
            elif weight.ndim > 1:
                weight.mul_(self.description.init_std / _TITAN_STD)

    def _precompute_rope_cache(self) -> Tensor:
        frequencies = torch.tensor(rotary_frequencies(self.description))
        if not self.rotary_table:
            return frequencies
        angles = torch.outer(torch.arange(self.model_args.max_seq_len).float(), frequencies).repeat(1, 2)
        return torch.cat([angles.cos(), angles.sin()], -1)
