"""TorchTitan's name for each of Hugging Face's tensors. Their layouts are the same, but for stacked experts."""

import re
from typing import NamedTuple

from primus_core.backend import Model
from primus_core.training import tensor_shapes

_EXPERT = re.compile(r"(.*\.experts\.)(\d+)\.(\w+)\.(weight|bias)")
# Applied in order.
_RENAMED = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attention",
    "kv_a_proj_with_mqa": "wkv_a",
    "kv_a_layernorm": "kv_norm",
    "kv_b_proj": "wkv_b",
    "q_a_proj": "wq_a",
    "q_a_layernorm": "q_norm",
    "q_b_proj": "wq_b",
    "q_proj": "wq",
    "k_proj": "wk",
    "v_proj": "wv",
    "o_proj": "wo",
    "mlp.gate.e_score_correction_bias": "moe.expert_bias",
    "mlp.gate.": "moe.router.gate.",
    "mlp.experts": "moe.experts",
    "mlp.shared_expert": "moe.shared_experts",
    "mlp": "feed_forward",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


class Place(NamedTuple):
    key: str
    expert: int | None = None
    """The index into a stack of all experts."""


def places(model: Model) -> dict[str, Place]:
    return {name: _place(name) for name in tensor_shapes(model)}


def plain_name(name: str) -> str:
    """A parameter's name without the wrappers that recomputing and compiling add."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def _place(name: str) -> Place:
    for theirs, titans in _RENAMED.items():
        name = name.replace(theirs, titans)
    if expert := _EXPERT.fullmatch(name):
        stack, number, part, kind = expert.groups()
        return Place(stack + part + ("_bias" if kind == "bias" else ""), int(number))
    return Place(name)
