"""Megatron's tensors in terms of core's, under the keys of a Megatron checkpoint."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from primus_core.backend import Model
from primus_core.training import Weights, layer_specs, tensor_shapes
from primus_kernels.layers.attention import fused_qkv_rows

_ENDS = {
    "embedding.word_embeddings.weight": "model.embed_tokens.weight",
    "decoder.final_layernorm.weight": "model.norm.weight",
    "output_layer.weight": "lm_head.weight",
}
# Each holds the named tensors end to end. A key appears once for each kind of layer that has it.
_MIXER = (
    ("linear_qkv.layer_norm_weight", "input_layernorm.weight"),
    ("q_layernorm.weight", "self_attn.q_norm.weight"),
    ("k_layernorm.weight", "self_attn.k_norm.weight"),
    ("core_attention.sinks", "self_attn.sinks"),
    ("linear_proj.weight", "self_attn.o_proj.weight"),
    ("output_bias", "self_attn.o_proj.bias"),
    ("q_down", "self_attn.q_a_proj.weight"),
    ("q_norm.weight", "self_attn.q_a_layernorm.weight"),
    ("linear_q_up.weight", "self_attn.q_b_proj.weight"),
    ("kv_down", "self_attn.kv_a_proj_with_mqa.weight"),
    ("kv_norm.weight", "self_attn.kv_a_layernorm.weight"),
    ("linear_kv_up.weight", "self_attn.kv_b_proj.weight"),
    ("in_proj.weight", " ".join(f"linear_attn.in_proj_{each}.weight" for each in ("qkv", "z", "b", "a"))),
    ("in_proj.weight", "mixer.in_proj.weight"),
    ("conv_bias", "mixer.conv1d.bias"),
    ("D", "mixer.D"),
    *(
        (key, f"{mixer}.{name}")
        for mixer in ("linear_attn", "mixer")
        for key, name in {
            "conv_weight": "conv1d.weight",
            "A_log": "A_log",
            "dt_bias": "dt_bias",
            "norm_weight": "norm.weight",
            "out_proj.weight": "out_proj.weight",
        }.items()
    ),
)
_FEED_FORWARD = (
    ("linear_fc1.layer_norm_weight", "post_attention_layernorm.weight"),
    ("linear_fc1.weight", "mlp.gate_proj.weight mlp.up_proj.weight"),
    ("linear_fc2.weight", "mlp.down_proj.weight"),
    ("router.weight", "mlp.gate.weight"),
    ("router.bias", "mlp.gate.bias"),
    ("router.expert_bias", "mlp.gate.e_score_correction_bias"),
    (
        "shared_experts.linear_fc1.weight",
        "mlp.shared_expert.gate_proj.weight mlp.shared_expert.up_proj.weight",
    ),
    ("shared_experts.linear_fc2.weight", "mlp.shared_expert.down_proj.weight"),
    ("shared_gate", "mlp.shared_expert_gate.weight"),
)
_EXPERT = {
    "gate_up": "gate_proj.weight up_proj.weight",
    "up": "up_proj.weight",
    "up_bias": "up_proj.bias",
    "down": "down_proj.weight",
    "gate_up_bias": "gate_proj.bias up_proj.bias",
    "down_bias": "down_proj.bias",
}
STORED_AS = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}
"""Checkpoints name these as Transformer Engine's layers do."""
_PATHS = {
    **{names: f"self_attention.{key}" for key, names in _MIXER},
    **{names: f"mlp.{key}" for key, names in _FEED_FORWARD},
    **{re.sub(r"\S+", r"mlp.experts.\g<0>", names): f"mlp.experts.{key}" for key, names in _EXPERT.items()},
    "input_layernorm.weight": "input_layernorm.weight",
    "post_attention_layernorm.weight": "pre_mlp_layernorm.weight",
    "self_attn.q_proj.weight self_attn.k_proj.weight self_attn.v_proj.weight": "self_attention.linear_qkv.weight",
    "self_attn.q_proj.weight self_attn.k_proj.weight": "self_attention.linear_qkv.weight",
    "self_attn.q_proj.weight": "self_attention.linear_q_up.weight",
}


def parameter_path(names: Iterable[str], *, reordered: bool = False) -> str:
    """Within its layer, of the parameter that holds core's tensors `names`. One that is not listed keeps its name."""
    joined = " ".join(name.split(".", 3)[-1] for name in names)
    if reordered and joined == "self_attn.q_proj.weight":
        return "self_attention.linear_gate.weight"
    return _PATHS.get(joined, joined)


@dataclass(frozen=True)
class Recipe:
    """One Megatron tensor: the rows of core's tensors end to end, in some order."""

    rows: dict[str, int]
    order: NDArray[np.int64] | None = None
    """Which of those rows it holds. None for all, as they come."""
    stack: int = 0
    """The rows are folded into this many experts, along a new first axis."""

    def part(self, weights: Weights, start: int, stop: int) -> NDArray[Any]:
        """A span of the first axis. Of experts, only those in the span are read."""
        names = list(self.rows)
        if self.stack:
            each = len(names) // self.stack
            joined = np.concatenate([weights(name) for name in names[start * each : stop * each]])
            return joined.reshape(stop - start, -1, joined.shape[-1])
        joined = np.concatenate([weights(name) for name in names])
        return joined[slice(start, stop) if self.order is None else self.order[start:stop]]

    def fill(self, name: str, target: NDArray[Any], whole: NDArray[Any]) -> None:
        """Copy the rows of core's tensor `name` that `whole` holds into `target`."""
        names = list(self.rows)
        first = sum(self.rows[each] for each in names[: names.index(name)])
        rows = whole.reshape(-1, *target.shape[1:])
        if self.order is None:
            target[:] = rows[first : first + len(target)]  # rows past the last are the vocabulary's padding
        else:
            own = (self.order >= first) & (self.order < first + len(target))
            target[self.order[own] - first] = rows[own]


def adjacent_channels(model: Model) -> int:
    return model.rotary_dim if model.rope_adjacent else 0


def recipes(model: Model) -> dict[str, Recipe]:
    shapes, found = tensor_shapes(model), {}

    def add(key: str, names: list[str], **options: Any) -> None:
        if all(name in shapes for name in names):
            found[key] = Recipe({name: shapes[name][0] for name in names}, **options)

    adjacent = adjacent_channels(model)
    for key, name in _ENDS.items():
        add(key, [name])
    for layer, spec in enumerate(layer_specs(model)):
        ours, theirs = f"decoder.layers.{layer}.", f"model.layers.{layer}."
        wide = model.global_attention if model.mixer(layer) == "attention" else None
        values, heads = not (wide and wide.keys_as_values), wide or model
        qkv, gate = fused_qkv_rows(
            model.num_heads, heads.num_kv_heads, heads.head_dim, model.attention_gate, adjacent, values
        )
        for module, table in (("self_attention.", _MIXER), ("mlp.", _FEED_FORWARD)):
            for key, names in table:
                order = qkv[: model.head_dim] if adjacent and key.endswith("_layernorm.weight") else None
                add(ours + module + key, [theirs + name for name in names.split()], order=order)
        if model.latent_attention or getattr(spec.mixer, "sharing", None) == "reuse":
            add(ours + "self_attention.linear_q_up.weight", [theirs + "self_attn.q_proj.weight"])
        for kind in ("weight", "bias"):
            projections = [f"{theirs}self_attn.{each}_proj.{kind}" for each in ("qkv" if values else "qk")]
            add(f"{ours}self_attention.linear_qkv.{kind}", projections, order=qkv)
            if model.attention_gate:
                add(f"{ours}self_attention.linear_gate.{kind}", projections[:1], order=gate)
        for key, names in _EXPERT.items() if spec.moe else ():
            if key.startswith("up") and model.activation != "relu2":
                continue  # it is part of `gate_up`
            experts = model.moe.experts if model.moe else 0
            every = [
                f"{theirs}mlp.experts.{number}.{name}" for number in range(experts) for name in names.split()
            ]
            add(f"{ours}mlp.experts.{key}", every, stack=0 if key.endswith("bias") else experts)
    for name in shapes.keys() - {name for recipe in found.values() for name in recipe.rows}:
        add(name.replace("model.", "decoder.", 1), [name])
    return found
