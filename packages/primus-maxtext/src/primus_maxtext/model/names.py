"""Which Hugging Face tensors each of MaxText's parameters holds."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from primus_core.backend import Experiment, Model

# Scanned layers share one parameter, with the layers along this axis.
LAYER_AXIS = 1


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
    stacked: bool = False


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
    layers = [_layer(model, f"model.layers.{index}") for index in range(model.num_layers)]
    if scanned:
        return found | {
            f"decoder.layers.{path}": Parameter(tuple(layer[path] for layer in layers), stacked=True)
            for path in layers[0]
        }
    return found | {
        f"decoder.layers_{index}.{path}": Parameter((slot,))
        for index, layer in enumerate(layers)
        for path, slot in layer.items()
    }


def _layer(model: Model, prefix: str) -> dict[str, Slot]:
    hidden, inner, width = model.hidden_size, model.ffn_hidden_size, model.head_dim

    def vector(name: str, *shape: int) -> Slot:
        return Slot((f"{prefix}.{name}",), shape)

    def kernel(name: str, *shape: int) -> Slot:
        return Slot((f"{prefix}.{name}.weight",), shape, transposed=True)

    slots = {
        "pre_self_attention_layer_norm.scale": vector("input_layernorm.weight", hidden),
        "post_self_attention_layer_norm.scale": vector("post_attention_layernorm.weight", hidden),
        "self_attention.out.kernel": kernel("self_attn.o_proj", model.num_heads, width, hidden),
    }
    for part in ("query", "key", "value"):
        ours, theirs = f"self_attention.{part}", f"self_attn.{part[0]}"
        heads = model.num_heads if part == "query" else model.num_kv_heads
        slots[f"{ours}.kernel"] = kernel(f"{theirs}_proj", hidden, heads, width)
        if model.qkv_bias:
            slots[f"{ours}.bias"] = vector(f"{theirs}_proj.bias", heads, width)
        if model.qk_norm and part != "value":
            slots[f"{ours}_norm.scale"] = vector(f"{theirs}_norm.weight", width)
    return slots | {
        "mlp.wi_0.kernel": kernel("mlp.gate_proj", hidden, inner),
        "mlp.wi_1.kernel": kernel("mlp.up_proj", hidden, inner),
        "mlp.wo.kernel": kernel("mlp.down_proj", inner, hidden),
    }
