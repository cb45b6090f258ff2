"""Which Hugging Face tensors each of MaxText's parameters holds."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from primus_core.backend import Experiment, Layer, Model, layer_specs
from primus_maxtext.config.families import cycle, family

_ROUTED = {
    "qwen3_moe": "moe_block",
    "gpt_oss": "GptOssMlp",
    "deepseek": "DeepSeekMoeBlock_0.MoeBlock_0",
    "llama4": "Llama4MoEBlock_0.MoeBlock_0",
}
_PROJECTIONS = {"gate_proj": "wi_0", "up_proj": "wi_1", "down_proj": "wo"}
_PATHS = _PROJECTIONS | {
    "input_layernorm": "pre_self_attention_layer_norm",
    "post_attention_layernorm": "post_self_attention_layer_norm",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "o_proj": "out",
    "q_norm": "query_norm",
    "k_norm": "key_norm",
    "q_a_proj": "wq_a",
    "q_a_layernorm": "q_norm",
    "q_b_proj": "wq_b",
    "kv_a_proj_with_mqa": "wkv_a",
    "kv_a_layernorm": "kv_norm",
    "kv_b_proj": "wkv_b",
    "e_score_correction_bias": "bias",
}


@dataclass(frozen=True)
class Slot:
    """A parameter, or one layer's slice of it, and the tensors that fill it."""

    names: tuple[str, ...]
    """More than one tensor means experts, stacked along a first axis."""
    transposed: bool = False
    """MaxText's kernels are [inputs, outputs], and Hugging Face's the other way round."""

    def put(self, tensors: list[NDArray[Any]], shape: tuple[int, ...]) -> NDArray[Any]:
        """`shape` is MaxText's, in which attention's heads have an axis of their own."""
        laid = [tensor.T if self.transposed else tensor for tensor in tensors]
        return (np.stack(laid) if len(laid) > 1 else laid[0]).reshape(shape)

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
    ends = {
        "token_embedder.embedding": Slot(("model.embed_tokens.weight",)),
        "decoder.decoder_norm.scale": Slot(("model.norm.weight",)),
    }
    if not model.tie_embeddings:
        ends["decoder.logits_dense.kernel"] = Slot(("lm_head.weight",), transposed=True)
    found = {path: Parameter((slot,)) for path, slot in ends.items()}
    specs = layer_specs(model)
    for module, indices in _modules(model, scanned).items():
        layers = [_slots(model, specs[index], f"model.layers.{index}.") for index in indices]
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


def _slots(model: Model, layer: Layer, prefix: str) -> dict[str, Slot]:
    block, slots = family(model).block, {}
    paths = _PATHS | {"self_attn": "GptOssAttention" if block == "gpt_oss" else "self_attention"}
    if moe := layer.moe:
        paths |= {"mlp": _ROUTED[block], "shared_expert": "shared_experts"}
        for name, shape in moe.expert_tensors(model.hidden_size).items():
            linear, kind = name.split(".")
            names = tuple(f"{prefix}mlp.experts.{expert}.{name}" for expert in range(moe.router.experts))
            path = f"{_ROUTED[block]}.{_PROJECTIONS[linear]}{'_bias' * (kind == 'bias')}"
            slots[path] = Slot(names, transposed=len(shape) == 2)
    for name, shape in layer.tensors(model.hidden_size).items():
        weight = {"weight": "kernel" if len(shape) == 2 else "scale"}
        path = ".".join((paths | weight).get(part, part) for part in name.split("."))
        slot = Slot((prefix + name,), transposed=len(shape) == 2)
        slots[path.replace(".MoeBlock_0.shared_experts", ".shared_experts")] = slot
    return slots
