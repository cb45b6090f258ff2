"""TorchTitan's name for each of Hugging Face's tensors. Their layouts are the same, but for stacked experts."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

_EXPERT = re.compile(r"(.*\.experts\.)(?:(\d+)\.)?(\w+)\.(weight|bias|lora_A|lora_B)")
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
    "gate_up_proj": "w13",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


class StoredKey(NamedTuple):
    key: str
    expert: int | None = None
    """The index into a stack of all experts."""


def stored_key(name: str) -> StoredKey:
    """Of one of core's tensors, or of a stack of experts, whose name has no number."""
    for theirs, titans in _RENAMED.items():
        name = name.replace(theirs, titans)
    if expert := _EXPERT.fullmatch(name):
        stack, number, part, kind = expert.groups()
        return StoredKey(
            stack + part + ("" if kind == "weight" else f"_{kind}"), int(number) if number else None
        )
    return StoredKey(name)


def stored_tensors(parts: Iterable[Any]) -> dict[str, Any]:
    """By their keys in a checkpoint, which lack the wrappers that recomputing and compiling add."""
    states = (part.state_dict(keep_vars=True) for part in parts)
    return {key.replace("_orig_mod.", ""): tensor for state in states for key, tensor in state.items()}
