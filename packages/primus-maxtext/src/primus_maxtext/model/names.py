"""Which Hugging Face tensors each of MaxText's parameters holds."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from primus_core.backend import Experiment, Model
from primus_maxtext.config.families import cycle, family

_ROUTED = {
    "qwen3_moe": "moe_block",
    "gpt_oss": "GptOssMlp",
    "deepseek": "DeepSeekMoeBlock_0.MoeBlock_0",
    "llama4": "Llama4MoEBlock_0.MoeBlock_0",
}


@dataclass(frozen=True)
class Slot:
    """A parameter, or one layer's slice of it, and the tensors that fill it."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    """Of each tensor in MaxText's layout. More than one tensor means experts, stacked along a first axis."""
    transposed: bool = False
    """MaxText's kernels are [inputs, outputs], and Hugging Face's the other way round."""

    def put(self, tensors: list[NDArray[Any]]) -> NDArray[Any]:
        laid = [(tensor.T if self.transposed else tensor).reshape(self.shape) for tensor in tensors]
        return np.stack(laid) if len(laid) > 1 else laid[0]

    def take(self, name: str, shape: tuple[int, ...], stored: NDArray[Any]) -> NDArray[Any]:
        tensor: NDArray[Any] = stored[self.names.index(name)] if len(self.names) > 1 else stored
        return tensor.reshape(shape[::-1]).T if self.transposed else tensor.reshape(shape)


@dataclass(frozen=True)
class Parameter:
    slots: tuple[Slot, ...]
    layer_axis: int | None = None
    """Scanned layers share one array, with a slot at each index of this axis."""
    trained: bool = True

    def layer(self, array: NDArray[Any], index: int) -> NDArray[Any]:
        """A view of one slot."""
        return array if self.layer_axis is None else np.moveaxis(array, self.layer_axis, 0)[index]


def is_scanned(experiment: Experiment) -> bool:
    return bool(experiment.native.get("scan_layers", True))


def parameters(model: Model, scanned: bool) -> dict[str, Parameter]:
    """By dotted path in MaxText's model."""
    hidden, vocabulary = model.hidden_size, model.vocab_size
    ends = {
        "token_embedder.embedding": Slot(("model.embed_tokens.weight",), (vocabulary, hidden)),
        "decoder.decoder_norm.scale": Slot(("model.norm.weight",), (hidden,)),
    }
    if not model.tie_embeddings:
        ends["decoder.logits_dense.kernel"] = Slot(("lm_head.weight",), (hidden, vocabulary), True)
    found = {path: Parameter((slot,)) for path, slot in ends.items()}
    for module, indices in _modules(model, scanned).items():
        layers = [_Layer(model, index).slots() for index in indices]
        for path in layers[0]:
            trained = not layers[0][path].names[0].endswith("e_score_correction_bias")
            axis = (1 if trained else 0) if scanned else None
            found[f"decoder.{module}.{path}"] = Parameter(tuple(each[path] for each in layers), axis, trained)
    return found


def _modules(model: Model, scanned: bool) -> dict[str, range]:
    """The decoder's modules, and the layers that each holds."""
    layers = range(model.num_layers)
    stacks = {"layers": layers}
    if model.moe and model.latent_attention:
        stacks = {
            "dense_layers": layers[: model.moe.dense_layers],
            "moe_layers": layers[model.moe.dense_layers :],
        }
    if not scanned:
        return {f"{name}_{at}": each[at : at + 1] for name, each in stacks.items() for at in range(len(each))}
    if (period := cycle(model)) > 1:
        return {f"layers.layers_{first}": layers[first::period] for first in range(period)}
    return stacks


@dataclass(frozen=True)
class _Layer:
    model: Model
    index: int

    def slots(self) -> dict[str, Slot]:
        model, block = self.model, family(self.model).block
        hidden = model.hidden_size
        mixer = self._latent_attention() if model.latent_attention else self._attention()
        slots = {
            "pre_self_attention_layer_norm.scale": self._vector("input_layernorm.weight", hidden),
            "post_self_attention_layer_norm.scale": self._vector("post_attention_layernorm.weight", hidden),
        } | _under("GptOssAttention" if block == "gpt_oss" else "self_attention", mixer)
        if not (model.moe and model.has_experts(self.index)):
            return slots | _under("mlp", self._swiglu("mlp", model.ffn_hidden_size))
        shared = self._swiglu("mlp.shared_expert", model.moe.shared_ffn_hidden_size)
        return (
            slots
            | _under(_ROUTED[block], self._experts())
            | _under(_ROUTED[block].replace(".MoeBlock_0", ".shared_experts"), shared)
        )

    def _attention(self) -> dict[str, Slot]:
        model = self.model
        hidden, width = model.hidden_size, model.head_dim
        slots = {"out.kernel": self._kernel("self_attn.o_proj", model.num_heads, width, hidden)}
        for part in ("query", "key", "value"):
            name = f"self_attn.{part[0]}"
            heads = model.num_heads if part == "query" else model.num_kv_heads
            slots[f"{part}.kernel"] = self._kernel(f"{name}_proj", hidden, heads, width)
            if model.qkv_bias:
                slots[f"{part}.bias"] = self._vector(f"{name}_proj.bias", heads, width)
            if model.qk_norm and part != "value":
                slots[f"{part}_norm.scale"] = self._vector(f"{name}_norm.weight", width)
        if model.output_bias:
            slots["out.bias"] = self._vector("self_attn.o_proj.bias", hidden)
        if model.attention_sinks:
            slots["sinks"] = self._vector("self_attn.sinks", model.num_heads)
        return slots

    def _latent_attention(self) -> dict[str, Slot]:
        model, latent = self.model, self.model.latent_attention
        assert latent
        hidden, heads, rank = model.hidden_size, model.num_heads, latent.kv_rank
        query = (heads, model.head_dim + latent.rope_dim)
        slots = {"query.kernel": self._kernel("self_attn.q_proj", hidden, *query)}
        if latent.q_rank:
            slots = {
                "wq_a.kernel": self._kernel("self_attn.q_a_proj", hidden, latent.q_rank),
                "q_norm.scale": self._vector("self_attn.q_a_layernorm.weight", latent.q_rank),
                "wq_b.kernel": self._kernel("self_attn.q_b_proj", latent.q_rank, *query),
            }
        return slots | {
            "wkv_a.kernel": self._kernel("self_attn.kv_a_proj_with_mqa", hidden, rank + latent.rope_dim),
            "kv_norm.scale": self._vector("self_attn.kv_a_layernorm.weight", rank),
            "wkv_b.kernel": self._kernel(
                "self_attn.kv_b_proj", rank, heads, model.head_dim + latent.value_dim
            ),
            "out.kernel": self._kernel("self_attn.o_proj", heads, latent.value_dim, hidden),
        }

    def _swiglu(self, name: str, inner: int) -> dict[str, Slot]:
        parts = self._projections(inner) if inner else []
        return {f"{path}.kernel": self._kernel(f"{name}.{part}", *shape) for path, part, shape in parts}

    def _experts(self) -> dict[str, Slot]:
        moe = self.model.moe
        assert moe
        slots = {"gate.kernel": self._kernel("mlp.gate", self.model.hidden_size, moe.experts)}
        if moe.linear_bias or moe.expert_bias:
            name = "mlp.gate.bias" if moe.linear_bias else "mlp.gate.e_score_correction_bias"
            slots["gate.bias"] = self._vector(name, moe.experts)
        for path, part, shape in self._projections(moe.ffn_hidden_size):
            each = [f"model.layers.{self.index}.mlp.experts.{expert}.{part}" for expert in range(moe.experts)]
            slots[path] = Slot(tuple(f"{name}.weight" for name in each), shape, transposed=True)
            if moe.linear_bias:
                slots[f"{path}_bias"] = Slot(tuple(f"{name}.bias" for name in each), shape[1:])
        return slots

    def _projections(self, inner: int) -> list[tuple[str, str, tuple[int, int]]]:
        up = (self.model.hidden_size, inner)
        return [("wi_0", "gate_proj", up), ("wi_1", "up_proj", up), ("wo", "down_proj", (up[1], up[0]))]

    def _vector(self, name: str, *shape: int) -> Slot:
        return Slot((f"model.layers.{self.index}.{name}",), shape)

    def _kernel(self, name: str, *shape: int) -> Slot:
        return Slot((f"model.layers.{self.index}.{name}.weight",), shape, transposed=True)


def _under(module: str, slots: dict[str, Slot]) -> dict[str, Slot]:
    return {f"{module}.{path}": slot for path, slot in slots.items()}
