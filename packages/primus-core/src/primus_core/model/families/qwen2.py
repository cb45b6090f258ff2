"""Qwen2 and Qwen2.5."""

from primus_core.model.family import Family


class Qwen2(Family):
    model_type, architecture, tokenizer = "qwen2", "Qwen2ForCausalLM", "Qwen"
    general = True
    fixed = {"qkv_bias": True}
    defaults = Family.defaults | {"num_key_value_heads": 32}
