"""Megatron's tensors in terms of Hugging Face's, under the keys of a Megatron checkpoint."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from primus_core.backend import Model
from primus_core.training import Weights, tensor_shapes

_LAYER = {
    "self_attention.linear_qkv.layer_norm_weight": ["input_layernorm.weight"],
    "self_attention.linear_qkv.weight": [f"self_attn.{each}_proj.weight" for each in "qkv"],
    "self_attention.linear_qkv.bias": [f"self_attn.{each}_proj.bias" for each in "qkv"],
    "self_attention.q_layernorm.weight": ["self_attn.q_norm.weight"],
    "self_attention.k_layernorm.weight": ["self_attn.k_norm.weight"],
    "self_attention.linear_proj.weight": ["self_attn.o_proj.weight"],
    "mlp.linear_fc1.layer_norm_weight": ["post_attention_layernorm.weight"],
    "mlp.linear_fc1.weight": ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
    "mlp.linear_fc2.weight": ["mlp.down_proj.weight"],
}
_ENDS = {
    "embedding.word_embeddings.weight": ["model.embed_tokens.weight"],
    "decoder.final_layernorm.weight": ["model.norm.weight"],
    "output_layer.weight": ["lm_head.weight"],
}


@dataclass(frozen=True)
class Joined:
    """One Megatron tensor: Hugging Face tensors joined along their first axis.

    With `groups`, the first slice of each comes first, then the second of each, and so on. That is how a
    key-value head lies next to its query heads.
    """

    rows: dict[str, int]
    groups: int = 1

    def join(self, weights: Weights) -> NDArray[Any]:
        parts = [weights(name) for name in self.rows]
        rest = parts[0].shape[1:]
        return np.concatenate([part.reshape(self.groups, -1, *rest) for part in parts], 1).reshape(-1, *rest)

    def take(self, name: str, joined: NDArray[Any]) -> NDArray[Any]:
        names, rest = list(self.rows), joined.shape[1:]
        start = sum(self.rows[each] for each in names[: names.index(name)]) // self.groups
        # Rows past the last are the vocabulary's padding.
        grouped = joined[: sum(self.rows.values())].reshape(self.groups, -1, *rest)
        return grouped[:, start : start + self.rows[name] // self.groups].reshape(-1, *rest)


def name_map(model: Model) -> dict[str, Joined]:
    shapes = tensor_shapes(model)
    sources = dict(_ENDS)
    for layer in range(model.num_layers):
        for key, names in _LAYER.items():
            sources[f"decoder.layers.{layer}.{key}"] = [f"model.layers.{layer}.{name}" for name in names]
    return {
        key: Joined({name: shapes[name][0] for name in names}, model.num_kv_heads if names[2:] else 1)
        for key, names in sources.items()
        if names[0] in shapes
    }
