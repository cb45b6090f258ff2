"""The tensors of a model, under Hugging Face's names. Every engine maps to and from these."""

import math

from primus_core.model.description import Model

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
OUTPUT = "lm_head.weight"

type Shapes = dict[str, tuple[int, ...]]


def tensor_shapes(model: Model) -> Shapes:
    """Every tensor once: a tied output layer is not listed."""
    shapes: Shapes = {EMBEDDING: (model.vocab_size, model.hidden_size)}
    for layer in range(model.num_layers):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in _layer_shapes(model).items()}
    shapes[FINAL_NORM] = (model.hidden_size,)
    if not model.tie_embeddings:
        shapes[OUTPUT] = shapes[EMBEDDING]
    return shapes


def count_parameters(model: Model) -> int:
    return sum(map(math.prod, tensor_shapes(model).values()))


def _layer_shapes(model: Model) -> Shapes:
    hidden, inner = model.hidden_size, model.ffn_hidden_size
    queries, keys = model.num_heads * model.head_dim, model.num_kv_heads * model.head_dim
    shapes: Shapes = {"input_layernorm.weight": (hidden,)}
    for name, width in (("q", queries), ("k", keys), ("v", keys)):
        shapes[f"self_attn.{name}_proj.weight"] = (width, hidden)
        if model.qkv_bias:
            shapes[f"self_attn.{name}_proj.bias"] = (width,)
    if model.qk_norm:
        shapes["self_attn.q_norm.weight"] = shapes["self_attn.k_norm.weight"] = (model.head_dim,)
    return shapes | {
        "self_attn.o_proj.weight": (hidden, queries),
        "post_attention_layernorm.weight": (hidden,),
        "mlp.gate_proj.weight": (inner, hidden),
        "mlp.up_proj.weight": (inner, hidden),
        "mlp.down_proj.weight": (hidden, inner),
    }
