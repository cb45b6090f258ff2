"""Each family of transformers models as a table: what its config calls our keys, and what its code fixes."""

from dataclasses import dataclass, field
from typing import Any

from primus_core.errors import ConfigError

type Config = dict[str, Any]

_DECODER = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "vocab_size": "vocab_size",
    "max_positions": "max_position_embeddings",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
    "init_std": "initializer_range",
}
_ROUTED = _DECODER | {"moe.top_k": "num_experts_per_tok", "moe.ffn_hidden_size": "moe_intermediate_size"}
_ALL_ROUTED = _ROUTED | {"moe.experts": "num_local_experts", "moe.ffn_hidden_size": "intermediate_size"}
_DEEPSEEK = _ROUTED | {
    "head_dim": "qk_nope_head_dim",
    "moe.experts": "n_routed_experts",
    "moe.dense_layers": "first_k_dense_replace",
    "moe.scale": "routed_scaling_factor",
    "moe.groups": "n_group",
    "moe.top_groups": "topk_group",
    "latent_attention.q_rank": "q_lora_rank",
    "latent_attention.kv_rank": "kv_lora_rank",
    "latent_attention.rope_dim": "qk_rope_head_dim",
    "latent_attention.value_dim": "v_head_dim",
}
_QWEN3_5 = {
    "delta_net.key_heads": "linear_num_key_heads",
    "delta_net.value_heads": "linear_num_value_heads",
    "delta_net.key_dim": "linear_key_head_dim",
    "delta_net.value_dim": "linear_value_head_dim",
    "delta_net.conv_width": "linear_conv_kernel_dim",
}
_QWEN3_5_FIXED = {"qk_norm": True, "attention_gate": True, "zero_centered_norms": True}
_QWEN3_5_LAYERS = {"delta_net": "linear_attention", "attention": "full_attention"}
_SHARED_EXPERTS = {"mlp.shared_expert.": "mlp.shared_experts."}

_DEFAULTS = {
    "head_dim": None,
    "num_key_value_heads": None,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-6,
    "initializer_range": 0.02,
    "rope_theta": 10000.0,
}
_BALANCED = _DEFAULTS | {"router_aux_loss_coef": 0.001}
_LONG_BALANCED = _BALANCED | {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
}
_DEEPSEEK_DEFAULTS = _DEFAULTS | {"q_lora_rank": 1536, "qk_rope_head_dim": 64, "v_head_dim": 128}
_QWEN3_5_DEFAULTS = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    names: dict[str, str]
    fixed: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    """What transformers takes for a key that a config leaves out. Any other key of `names` must be there."""
    needs: dict[str, Any] = field(default_factory=dict)
    """Config keys for which we can follow only one value. An export spells them out for vLLM and llama.cpp."""
    layer_types: dict[str, str] = field(default_factory=dict)
    """Our mixers under the config's names for them."""
    renames: dict[str, str] = field(default_factory=dict)
    """From parts of our tensors' names to those in its files, applied in order."""
    stacked_experts: str | None = None
    """Its files hold all experts in one [expert, in, out] tensor, with gate and up in `halves` or `alternating`."""
    aliases: dict[str, str] = field(default_factory=dict)
    """Other spellings that transformers reads, each with the key that it stands for."""


FAMILIES = (
    Family("llama", "LlamaForCausalLM", _DECODER, defaults=_DEFAULTS | {"max_position_embeddings": 2048}),
    Family(
        "qwen2", "Qwen2ForCausalLM", _DECODER, {"qkv_bias": True}, _DEFAULTS | {"num_key_value_heads": 32}
    ),
    Family(
        "qwen3",
        "Qwen3ForCausalLM",
        _DECODER,
        {"qk_norm": True},
        _DEFAULTS | {"num_key_value_heads": 32, "head_dim": 128},
    ),
    Family(
        "mixtral",
        "MixtralForCausalLM",
        _ALL_ROUTED,
        defaults=_LONG_BALANCED | {"rope_theta": 1e6, "num_experts_per_tok": 2},
        needs={"sliding_window": None, "router_jitter_noise": 0.0},
        renames={"mlp.": "block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
        aliases={"num_experts": "num_local_experts"},
    ),
    Family(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        _ROUTED
        | {
            "moe.experts": "num_experts",
            "moe.normalize": "norm_topk_prob",
            "moe.every": "decoder_sparse_step",
        },
        {"qk_norm": True},
        _BALANCED
        | {
            "num_key_value_heads": 4,
            "num_experts_per_tok": 8,
            "norm_topk_prob": False,
            "decoder_sparse_step": 1,
        },
        {"mlp_only_layers": []},
        aliases={"num_local_experts": "num_experts"},
    ),
    Family(
        "deepseek_v2",
        "DeepseekV2ForCausalLM",
        _DEEPSEEK,
        {"moe.normalize": False},
        _DEEPSEEK_DEFAULTS
        | {
            "max_position_embeddings": 2048,
            "first_k_dense_replace": 0,
            "n_shared_experts": 2,
            "routed_scaling_factor": 1.0,
            "topk_method": "greedy",
            "n_group": None,
            "topk_group": None,
        },
        {"norm_topk_prob": False, "scoring_func": "softmax", "moe_layer_freq": 1},
        renames=_SHARED_EXPERTS,
        aliases={"num_experts": "n_routed_experts"},
    ),
    Family(
        "deepseek_v3",
        "DeepseekV3ForCausalLM",
        _DEEPSEEK | {"moe.normalize": "norm_topk_prob"},
        {"moe.score": "sigmoid", "moe.expert_bias": True},
        _DEEPSEEK_DEFAULTS
        | {
            "num_key_value_heads": 128,
            "max_position_embeddings": 4096,
            "first_k_dense_replace": 3,
            "n_shared_experts": 1,
            "num_experts_per_tok": 8,
            "norm_topk_prob": True,
            "routed_scaling_factor": 2.5,
            "n_group": 8,
            "topk_group": 4,
        },
        {"rope_interleave": True, "topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1},
        renames=_SHARED_EXPERTS,
        aliases={"num_local_experts": "n_routed_experts"},
    ),
    Family(
        "gpt_oss",
        "GptOssForCausalLM",
        _ALL_ROUTED | {"window": "sliding_window", "moe.swiglu_limit": "swiglu_limit"},
        {"qkv_bias": True, "output_bias": True, "attention_sinks": True, "moe.linear_bias": True},
        _LONG_BALANCED
        | {
            "head_dim": 64,
            "num_experts_per_tok": 4,
            "sliding_window": 128,
            "swiglu_limit": 7.0,
            "rope_theta": 150000.0,
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 32.0,
                "truncate": False,
                "original_max_position_embeddings": 4096,
            },
        },
        {"attention_bias": True, "swiglu_alpha": 1.702},
        {"sliding": "sliding_attention", "attention": "full_attention"},
        {"mlp.gate.": "mlp.router."},
        "alternating",
        {"num_experts": "num_local_experts"},
    ),
    Family(
        "llama4_text",
        "Llama4ForCausalLM",
        _ALL_ROUTED
        | {
            "ffn_hidden_size": "intermediate_size_mlp",
            "window": "attention_chunk_size",
            "qk_l2_norm": "use_qk_norm",
            "moe.shared_ffn_hidden_size": "intermediate_size",
            "moe.every": "interleave_moe_layer_step",
        },
        {"rope_adjacent": True, "moe.score": "sigmoid", "moe.normalize": False, "moe.weigh_inputs": True},
        _LONG_BALANCED
        | {
            "head_dim": 128,
            "num_experts_per_tok": 1,
            "interleave_moe_layer_step": 1,
            "no_rope_layer_interval": 4,
            "attention_chunk_size": 8192,
            "floor_scale": 8192,
            "rope_theta": 500000.0,
            "use_qk_norm": True,
        },
        {"attn_temperature_tuning": True, "attn_scale": 0.1, "router_jitter_noise": 0.0},
        {"chunked": "chunked_attention", "unrotated": "full_attention"},
        {"mlp.gate.": "mlp.router.", "mlp.": "feed_forward."},
        "halves",
    ),
    Family(
        "qwen3_5_text",
        "Qwen3_5ForCausalLM",
        _DECODER | _QWEN3_5,
        _QWEN3_5_FIXED,
        _DEFAULTS | _QWEN3_5_DEFAULTS | {"num_key_value_heads": 4},
        layer_types=_QWEN3_5_LAYERS,
    ),
    Family(
        "qwen3_5_moe_text",
        "Qwen3_5MoeForCausalLM",
        _ROUTED
        | _QWEN3_5
        | {"moe.experts": "num_experts", "moe.shared_ffn_hidden_size": "shared_expert_intermediate_size"},
        _QWEN3_5_FIXED | {"moe.shared_gate": True},
        _BALANCED
        | _QWEN3_5_DEFAULTS
        | {"num_key_value_heads": 2, "num_experts_per_tok": 8, "intermediate_size": 0},
        layer_types=_QWEN3_5_LAYERS,
    ),
    Family(
        "mamba2",
        "Mamba2ForCausalLM",
        {
            name: _DECODER[name]
            for name in ("num_layers", "hidden_size", "vocab_size", "tie_embeddings", "init_std")
        }
        | {
            "norm_eps": "layer_norm_epsilon",
            "mamba.expand": "expand",
            "mamba.head_dim": "head_dim",
            "mamba.state_dim": "state_size",
            "mamba.groups": "n_groups",
            "mamba.conv_width": "conv_kernel",
            "mamba.residual_in_fp32": "residual_in_fp32",
        },
        {"mixers": ["mamba"], "ffn_hidden_size": 0, "num_heads": 1},
        {
            "tie_word_embeddings": False,
            "initializer_range": 0.1,
            "layer_norm_epsilon": 1e-5,
            "expand": 2,
            "head_dim": 64,
            "state_size": 128,
            "n_groups": 8,
            "conv_kernel": 4,
            "residual_in_fp32": True,
        },
        {"use_bias": False, "use_conv_bias": True},
        renames={
            "model.norm": "model.norm_f",
            "model.": "backbone.",
            "embed_tokens": "embeddings",
            "input_layernorm": "norm",
        },
    ),
)


def family_in(config: Config) -> Family:
    """Of a model that also reads images, only the language model is used."""
    named = language_part(config).get("model_type")
    family = next((each for each in FAMILIES if each.model_type == named), None)
    if family is None:
        known = ", ".join(each.model_type for each in FAMILIES)
        raise ConfigError(f"its model_type is {named!r}, and Primus reads {known}")
    return family


def language_part(config: Config) -> Config:
    return config.get("text_config") or config


def with_defaults(whole: Config) -> Config:
    """The language model's keys as transformers completes them."""
    family, given = family_in(whole), language_part(whole)
    config = (
        family.defaults
        | given
        | {key: given[alias] for alias, key in family.aliases.items() if alias in given}
    )
    # The class around a language model has a switch of its own.
    return config | {"tie_word_embeddings": True} if whole.get("tie_word_embeddings") else config
