"""The tensors of a model, which every backend maps to and from, and the counts that follow from them."""

import math
from collections import Counter

from primus_core.model.description import Model
from primus_core.model.specs import EXPERT_BIAS, Shapes, layer_specs, under

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
OUTPUT = "lm_head.weight"


def tensor_shapes(model: Model) -> Shapes:
    """Every tensor once: a tied output layer is not listed. Each expert has tensors of its own."""
    hidden = model.hidden_size
    shapes: Shapes = {EMBEDDING: (model.vocab_size, hidden)}
    for number, layer in enumerate(layer_specs(model)):
        shapes |= under(f"model.layers.{number}.", layer.tensors(hidden))
        if moe := layer.moe:
            for expert in range(moe.router.experts):
                shapes |= under(f"model.layers.{number}.mlp.experts.{expert}.", moe.expert_tensors(hidden))
    shapes[FINAL_NORM] = (hidden,)
    return shapes if model.tie_embeddings else shapes | {OUTPUT: shapes[EMBEDDING]}


def count_parameters(model: Model, *, active: bool = False) -> int:
    """With `active`, only the experts that one token passes through count."""
    ends = model.hidden_size * (1 + model.vocab_size * (1 if model.tie_embeddings else 2))
    return ends + _in_layers(model, active, least_axes=1)


def flops_per_token(model: Model, seq_length: int) -> float:
    """Forward and backward, with no recomputation."""
    weights = model.vocab_size * model.hidden_size + _in_layers(model, True, least_axes=2)
    return 3.0 * (2 * weights + sum(layer.mixer.flops(seq_length) for layer in layer_specs(model)))


def _in_layers(model: Model, active: bool, least_axes: int) -> int:
    def size(shapes: Shapes) -> int:
        return sum(math.prod(s) for name, s in shapes.items() if len(s) >= least_axes and name != EXPERT_BIAS)

    total = 0
    for layer, count in Counter(layer_specs(model)).items():
        total += count * size(layer.tensors(model.hidden_size))
        if moe := layer.moe:
            experts = moe.router.top_k if active else moe.router.experts
            total += count * experts * size(moe.expert_tensors(model.hidden_size))
    return total
