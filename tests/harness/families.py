"""A shrunken form of each family of models, as overrides of its preset."""

# The dense families differ from the small model of the `train` fixture in a key or two.
LLAMA3 = "model.rope_scaling.factor=8 model.rope_scaling.original_positions=16"
QWEN2 = "model.qkv_bias=true model.tie_embeddings=true"
QWEN3 = "model.qk_norm=true model.head_dim=16"
GEMMA3 = (
    "model=gemma3_27B model.init=portable model.num_heads=4 model.num_kv_heads=2 model.head_dim=8 "
    "model.query_pre_attn_scalar=12 model.mixers=[sliding,attention] model.window=5 model.sliding_rope_theta=50"
)

_SMALL = (
    "model.init=portable model.num_heads=4 model.moe.ffn_hidden_size=16 model.moe.experts=4 model.moe.top_k=2"
)
_GROUPED = f"{_SMALL} model.num_kv_heads=2 model.head_dim=8"
_LATENT = (
    f"{_SMALL} model.head_dim=8 model.moe.shared_ffn_hidden_size=32 model.moe.dense_layers=1 "
    "model.latent_attention='{kv_rank: 16, rope_dim: 4, value_dim: 8}'"
)
_IN_GROUPS = "model.latent_attention.q_rank=24 model.moe.groups=2 model.moe.top_groups=1"
_LLAMA4 = f"{_GROUPED} model.moe.shared_ffn_hidden_size=16 model.window=6 model.mixers=[chunked,unrotated]"

FAMILIES = {
    "mixtral": f"model=mixtral_8x7B {_GROUPED}",
    "qwen3_moe": f"model=qwen3_30B_A3B {_GROUPED}",
    "deepseek_v2_lite": f"model=deepseek_v2_lite {_LATENT}",
    "deepseek_v2": f"model=deepseek_v2 {_LATENT} {_IN_GROUPS}",
    "deepseek_v3": f"model=deepseek_v3 {_LATENT} {_IN_GROUPS} model.moe.experts=8",
    "gpt_oss": f"model=gpt_oss_20B {_GROUPED} model.window=5 model.moe.swiglu_limit=0.7",
    "llama4_scout": f"model=llama4_17B16E {_LLAMA4} model.moe.top_k=1",
    # With heads of 8, step 7 magnifies rounding a thousandfold, in transformers' own fp32 too.
    "llama4_maverick": f"model=llama4_17B128E {_LLAMA4} model.head_dim=16",
    "qwen3_5": (
        f"model=qwen3_5_35B_A3B {_GROUPED} model.head_dim=32 model.rope_sections=[2,1,1] "
        "model.mixers=[delta_net,attention] model.moe.shared_ffn_hidden_size=16 "
        "model.delta_net='{key_heads: 2, value_heads: 4, key_dim: 16, value_dim: 8}'"
    ),
    "mamba2": (
        "model=mamba2_130M model.init=portable model.ffn_hidden_size=0 "
        "model.mamba='{head_dim: 16, state_dim: 8, groups: 2}'"
    ),
}  # fmt: skip


def smooth(family):
    """A gradient jumps where gpt-oss clamps, which turns rounding into real differences over many steps.

    Curves are therefore compared with the clamp out of reach, and single gradients with it at work.
    """
    return FAMILIES[family] + (" model.moe.swiglu_limit=7" if family == "gpt_oss" else "")


def plain(family):
    """transformers has neither a balance loss for each row nor a moving expert bias."""
    return smooth(family) + (
        "" if family == "mamba2" else " model.moe.balance_loss=0 model.moe.bias_update_rate=0"
    )


_DECODER = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
_ROUTED = _DECODER | {"num_experts_per_tok": 2, "head_dim": 8}
_DEEPSEEK = _DECODER | {
    "num_key_value_heads": 4,
    "moe_intermediate_size": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 8,
}
_QWEN3_5 = _DECODER | {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {"mrope_section": [2, 1, 1]},
}
_CONFIGS = {
    "llama": _DECODER,
    "mistral": _DECODER | {"sliding_window": 5},
    "qwen2": _DECODER,
    "qwen3": _DECODER | {"head_dim": 8},
    "gemma3_text": _DECODER
    | {"head_dim": 8, "query_pre_attn_scalar": 12, "sliding_window": 5, "sliding_window_pattern": 2},
    "mixtral": _ROUTED | {"num_local_experts": 4},
    "qwen3_moe": _ROUTED | {"num_experts": 4, "moe_intermediate_size": 16, "num_hidden_layers": 4},
    "deepseek_v2": _DEEPSEEK | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": _DEEPSEEK,
    "gpt_oss": _ROUTED | {"num_local_experts": 4, "sliding_window": 5, "swiglu_limit": 0.7},
    "llama4_text": _ROUTED
    | {
        "num_hidden_layers": 4,
        "num_local_experts": 4,
        "intermediate_size_mlp": 40,
        "attention_chunk_size": 6,
        "floor_scale": 6,
    },
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5
    | {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    },
    "mamba2": {
        "vocab_size": 300,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_heads": 4,
        "head_dim": 16,
        "state_size": 8,
        "n_groups": 2,
        "chunk_size": 8,
    },
}
# Each type of model that Primus reads, as a `config.json` that leaves all it can to transformers' defaults.
TINY_CONFIGS = {name: {"model_type": name, **config} for name, config in _CONFIGS.items()}
