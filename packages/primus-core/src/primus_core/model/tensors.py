"""The tensors of a model, which every engine maps to and from.

Names and layouts are Hugging Face's. Where its families differ, they are those of Qwen's, with a tensor for
each expert; `storage` translates for the others' files.
"""

import math
from collections import Counter

from primus_core.model.description import Model
from primus_core.model.parts import DeltaNet, Experts, LatentAttention, Mamba

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
OUTPUT = "lm_head.weight"
# Moved by a rule and not by the optimizer, so not a parameter.
EXPERT_BIAS = "mlp.gate.e_score_correction_bias"

type Shapes = dict[str, tuple[int, ...]]


def tensor_shapes(model: Model) -> Shapes:
    """Every tensor once: a tied output layer is not listed."""
    shapes: Shapes = {EMBEDDING: (model.vocab_size, model.hidden_size)}
    for layer in range(model.num_layers):
        inner = layer_shapes(model, layer)
        if model.moe and model.has_experts(layer):
            for expert in range(model.moe.experts):
                inner |= _under(f"mlp.experts.{expert}.", expert_shapes(model, model.moe))
        shapes |= _under(f"model.layers.{layer}.", inner)
    shapes[FINAL_NORM] = (model.hidden_size,)
    if not model.tie_embeddings:
        shapes[OUTPUT] = shapes[EMBEDDING]
    return shapes


def count_parameters(model: Model, *, active: bool = False) -> int:
    """With `active`, only the experts that one token passes through count."""
    total = model.hidden_size * (1 + model.vocab_size * (1 if model.tie_embeddings else 2))
    kinds = [(model.mixer(layer), model.has_experts(layer)) for layer in range(model.num_layers)]
    for kind, layers in Counter(kinds).items():
        shapes = layer_shapes(model, kinds.index(kind))
        total += layers * sum(math.prod(shape) for name, shape in shapes.items() if name != EXPERT_BIAS)
        if model.moe and kind[1]:
            each = sum(map(math.prod, expert_shapes(model, model.moe).values()))
            total += layers * each * (model.moe.top_k if active else model.moe.experts)
    return total


def layer_shapes(model: Model, layer: int) -> Shapes:
    """One layer's tensors, without its routed experts."""
    shapes: Shapes = {"input_layernorm.weight": (model.hidden_size,)}
    if model.delta_net and model.mixer(layer) == "delta_net":
        shapes |= _under("linear_attn.", _delta_net(model, model.delta_net))
    elif model.mamba and model.mixer(layer) == "mamba":
        shapes |= _under("mixer.", _mamba(model, model.mamba))
    elif model.latent_attention:
        shapes |= _under("self_attn.", _latent_attention(model, model.latent_attention))
    else:
        shapes |= _under("self_attn.", _attention(model))
    if model.moe and model.has_experts(layer):
        block = _around_experts(model, model.moe)
    else:
        block = _under("mlp.", _swiglu(model, model.ffn_hidden_size))
    return shapes | ({"post_attention_layernorm.weight": (model.hidden_size,)} if block else {}) | block


def expert_shapes(model: Model, moe: Experts) -> Shapes:
    weights = _swiglu(model, moe.ffn_hidden_size)
    biases: Shapes = {name.replace("weight", "bias"): shape[:1] for name, shape in weights.items()}
    return weights | (biases if moe.linear_bias else {})


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {prefix + name: shape for name, shape in shapes.items()}


def _swiglu(model: Model, inner: int) -> Shapes:
    up, down = (inner, model.hidden_size), (model.hidden_size, inner)
    return {"gate_proj.weight": up, "up_proj.weight": up, "down_proj.weight": down} if inner else {}


def _around_experts(model: Model, moe: Experts) -> Shapes:
    shapes: Shapes = {"mlp.gate.weight": (moe.experts, model.hidden_size)}
    if moe.linear_bias:
        shapes["mlp.gate.bias"] = (moe.experts,)
    if moe.expert_bias:
        shapes[EXPERT_BIAS] = (moe.experts,)
    if moe.shared_gate:
        shapes["mlp.shared_expert_gate.weight"] = (1, model.hidden_size)
    return shapes | _under("mlp.shared_expert.", _swiglu(model, moe.shared_ffn_hidden_size))


def _attention(model: Model) -> Shapes:
    queries, keys = model.num_heads * model.head_dim, model.num_kv_heads * model.head_dim
    shapes: Shapes = {}
    # With a gate, each head's query is followed by its gate.
    for name, width in (("q", queries * (1 + model.attention_gate)), ("k", keys), ("v", keys)):
        shapes[f"{name}_proj.weight"] = (width, model.hidden_size)
        if model.qkv_bias:
            shapes[f"{name}_proj.bias"] = (width,)
    if model.qk_norm:
        shapes["q_norm.weight"] = shapes["k_norm.weight"] = (model.head_dim,)
    if model.attention_sinks:
        shapes["sinks"] = (model.num_heads,)
    if model.output_bias:
        shapes["o_proj.bias"] = (model.hidden_size,)
    return shapes | {"o_proj.weight": (model.hidden_size, queries)}


def _latent_attention(model: Model, latent: LatentAttention) -> Shapes:
    """The rotated channels come last in a head, and neighbours rotate together."""
    hidden, queries = model.hidden_size, model.num_heads * (model.head_dim + latent.rope_dim)
    shapes: Shapes = {"q_proj.weight": (queries, hidden)}
    if rank := latent.q_rank:
        shapes = {
            "q_a_proj.weight": (rank, hidden),
            "q_a_layernorm.weight": (rank,),
            "q_b_proj.weight": (queries, rank),
        }
    return shapes | {
        "kv_a_proj_with_mqa.weight": (latent.kv_rank + latent.rope_dim, hidden),
        "kv_a_layernorm.weight": (latent.kv_rank,),
        "kv_b_proj.weight": (model.num_heads * (model.head_dim + latent.value_dim), latent.kv_rank),
        "o_proj.weight": (hidden, model.num_heads * latent.value_dim),
    }


def _delta_net(model: Model, net: DeltaNet) -> Shapes:
    hidden, values = model.hidden_size, net.value_heads * net.value_dim
    convolved = 2 * net.key_heads * net.key_dim + values
    return {
        "in_proj_qkv.weight": (convolved, hidden),
        "in_proj_z.weight": (values, hidden),
        "in_proj_b.weight": (net.value_heads, hidden),
        "in_proj_a.weight": (net.value_heads, hidden),
        "conv1d.weight": (convolved, 1, net.conv_width),
        "A_log": (net.value_heads,),
        "dt_bias": (net.value_heads,),
        "norm.weight": (net.value_dim,),
        "out_proj.weight": (hidden, values),
    }


def _mamba(model: Model, mamba: Mamba) -> Shapes:
    inner = mamba.expand * model.hidden_size
    heads, convolved = inner // mamba.head_dim, inner + 2 * mamba.groups * mamba.state_dim
    return {
        "in_proj.weight": (inner + convolved + heads, model.hidden_size),
        "conv1d.weight": (convolved, 1, mamba.conv_width),
        "conv1d.bias": (convolved,),
        "A_log": (heads,),
        "dt_bias": (heads,),
        "D": (heads,),
        "norm.weight": (inner,),
        "out_proj.weight": (model.hidden_size, inner),
    }
