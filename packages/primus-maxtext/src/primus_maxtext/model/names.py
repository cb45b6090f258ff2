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
    "gemma4": "mlp.moe_block.MoeBlock_0",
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
_GEMMA = {
    "input_layernorm": "pre_self_attention_norm",
    "post_mixer_layernorm": "post_self_attention_norm",
    "post_attention_layernorm": "pre_ffw_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_BY_BLOCK = dict.fromkeys(("gemma2", "gemma3", "gemma4"), _GEMMA) | {
    "gpt_oss": {"self_attn": "GptOssAttention"},
    "olmo3": {
        "self_attn": "attention",
        "post_mixer_layernorm": "post_self_attention_layer_norm",
        "post_feedforward_layernorm": "post_mlp_layer_norm",
    },
}
_AROUND_EXPERTS = {
    "mlp.router_norm.weight": "mlp.pre_forward_scale_2",
    "mlp.shared_pre_norm.weight": "pre_ffw_norm.scale",
    "mlp.shared_post_norm.weight": "mlp.post_feedforward_layernorm_1.scale",
    "mlp.routed_pre_norm.weight": "mlp.pre_feedforward_layernorm_2.scale",
    "mlp.routed_post_norm.weight": "mlp.post_feedforward_layernorm_2.scale",
}


@dataclass(frozen=True)
class Slot:
    """A parameter, or one layer's slice of it, and the tensors that fill it."""

    names: tuple[str, ...]
    """More than one tensor means experts, stacked along a first axis."""
    transposed: bool = False
    """MaxText's kernels are [inputs, outputs], and Hugging Face's the other way round."""
    offset: int = 0
    """MaxText holds `1 + weight` of a zero-centered norm."""

    def put(self, tensors: list[NDArray[Any]], shape: tuple[int, ...]) -> NDArray[Any]:
        """`shape` is MaxText's, in which attention's heads have an axis of their own."""
        laid = [tensor.T if self.transposed else tensor for tensor in tensors]
        whole = (np.stack(laid) if len(laid) > 1 else laid[0]).reshape(shape)
        return whole.astype(np.float32) + self.offset if self.offset else whole

    def take(self, name: str, shape: tuple[int, ...], stored: NDArray[Any]) -> NDArray[Any]:
        tensor: NDArray[Any] = stored[self.names.index(name)] if len(self.names) > 1 else stored
        tensor = tensor - self.offset if self.offset else tensor
        return tensor.reshape(shape[::-1]).T if self.transposed else tensor.reshape(shape)


@dataclass(frozen=True)
class Parameter:
    slots: tuple[Slot, ...]
    layer_axes: tuple[int, ...] = ()
    """Scanned layers share one array, with a slot at each index of these axes."""
    trained: bool = True

    def layer(self, array: NDArray[Any], index: int) -> NDArray[Any]:
        """A view of one slot."""
        by_layer = np.moveaxis(array, self.layer_axes, range(len(self.layer_axes)))
        place: Any = (*np.unravel_index(index, by_layer.shape[: len(self.layer_axes)]), ...)
        view: NDArray[Any] = by_layer[place]
        return view


def is_scanned(experiment: Experiment) -> bool:
    return bool(experiment.native.get("scan_layers", True))


def parameters(model: Model, scanned: bool) -> dict[str, Parameter]:
    """By dotted path in MaxText's model."""
    ends = {
        "token_embedder.embedding": Slot(("model.embed_tokens.weight",)),
        "decoder.decoder_norm.scale": Slot(("model.norm.weight",), offset=model.zero_centered_norms),
    }
    if not model.tie_embeddings:
        ends["decoder.logits_dense.kernel"] = Slot(("lm_head.weight",), transposed=True)
    found = {path: Parameter((slot,)) for path, slot in ends.items()}
    specs = layer_specs(model)
    for module, indices in _modules(model, scanned).items():
        layers = [_slots(model, specs[index], int(index)) for index in indices.flat]
        for path in layers[0]:
            trained = not layers[0][path].names[0].endswith("e_score_correction_bias")
            axes = tuple(range(trained, trained + indices.ndim))
            found[f"decoder.{module.rstrip('+')}.{path}"] = Parameter(
                tuple(each[path] for each in layers), axes, trained
            )
    return found


def _modules(model: Model, scanned: bool) -> dict[str, NDArray[np.int64]]:
    """The decoder's modules, and the layers that each holds: with an axis for each scan over them.

    Each of Gemma 2's modules holds two layers under names of their own, and stands again with a `+`.
    """
    layers, block = np.arange(model.num_layers), family(model).block
    stacks = {"layers": layers}
    if model.moe and model.latent_attention:
        dense = model.moe.dense_layers
        stacks = {"dense_layers": layers[:dense], "moe_layers": layers[dense:]}
    if block == "gemma2":
        pairs = (
            {"layers": layers.reshape(-1, 2).T}
            if scanned
            else {f"layers_{n}": pair for n, pair in enumerate(layers.reshape(-1, 2))}
        )
        return {name + "+" * second: pair[second] for name, pair in pairs.items() for second in (0, 1)}
    if not scanned:
        return {f"{name}_{at}": each[at] for name, each in stacks.items() for at in range(len(each))}
    if block in ("gemma3", "gemma4"):
        whole, rest = np.split(layers, [len(layers) // 6 * 6])
        whole = whole.reshape(-1, 6)
        stacks = {f"layers.layers_{n}": whole[:, n] for n in range(6)}
        stacks |= {f"layers_remainder.layers_{n}": layer for n, layer in enumerate(rest)}
        if block == "gemma4":
            stacks = {"scanned_blocks.local_layers": whole[:, :5], "scanned_blocks.global_layer": whole[:, 5]}
            stacks["layers_remainder.local_layers"] = rest
        return {name: each for name, each in stacks.items() if each.size}
    if (period := cycle(model)) > 1 or block == "olmo3":
        return {f"layers.layers_{first}": layers[first::period] for first in range(period)}
    return stacks


def _slots(model: Model, layer: Layer, number: int) -> dict[str, Slot]:
    block, prefix, slots = family(model).block, f"model.layers.{number}.", {}
    paths = _PATHS | {"self_attn": "self_attention"} | _BY_BLOCK.get(block, {})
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
        path = _AROUND_EXPERTS.get(name, path.replace(".MoeBlock_0.shared_experts", ".shared_experts"))
        if block == "gemma2":
            path = path.replace(".", "_global." if number % 2 else "_local.", 1)
        slots[path] = Slot((prefix + name,), len(shape) == 2, model.zero_centered_norms and "norm" in name)
    return slots
