"""Each family of transformers models as a table: what its config calls our keys, and what its code fixes."""

from dataclasses import dataclass, field
from typing import Any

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


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    names: dict[str, str]
    fixed: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    """What transformers takes for a key that a config leaves out, where we would take something else."""
    needs: dict[str, Any] = field(default_factory=dict)
    """Config keys for which we can follow only one value."""
    layer_types: dict[str, str] = field(default_factory=dict)
    """Our mixers under the config's names for them."""
    renames: dict[str, str] = field(default_factory=dict)
    """From parts of our tensors' names to those in its files, applied in order."""
    stacked_experts: str | None = None
    """Its files hold all experts in one [expert, in, out] tensor, with gate and up in `halves` or `alternating`."""


FAMILIES = (
    Family("llama", "LlamaForCausalLM", _DECODER),
    Family("qwen2", "Qwen2ForCausalLM", _DECODER, {"qkv_bias": True}),
    Family("qwen3", "Qwen3ForCausalLM", _DECODER, {"qk_norm": True}, {"head_dim": 128}),
    Family(
        "mixtral",
        "MixtralForCausalLM",
        _ALL_ROUTED,
        defaults={"rms_norm_eps": 1e-5, "rope_theta": 1e6},
        needs={"sliding_window": None},
        renames={"mlp.": "block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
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
        {"norm_topk_prob": False},
        {"mlp_only_layers": []},
    ),
    Family(
        "deepseek_v2", "DeepseekV2ForCausalLM", _DEEPSEEK, {"moe.normalize": False}, renames=_SHARED_EXPERTS
    ),
    Family(
        "deepseek_v3",
        "DeepseekV3ForCausalLM",
        _DEEPSEEK | {"moe.normalize": "norm_topk_prob"},
        {"moe.score": "sigmoid", "moe.expert_bias": True},
        needs={"rope_interleave": True},
        renames=_SHARED_EXPERTS,
    ),
    Family(
        "gpt_oss",
        "GptOssForCausalLM",
        _ALL_ROUTED | {"window": "sliding_window", "moe.swiglu_limit": "swiglu_limit"},
        {"qkv_bias": True, "output_bias": True, "attention_sinks": True, "moe.linear_bias": True},
        {"rms_norm_eps": 1e-5, "rope_theta": 150000.0, "swiglu_limit": 7.0},
        {"attention_bias": True, "swiglu_alpha": 1.702},
        {"sliding": "sliding_attention", "attention": "full_attention"},
        {"mlp.gate.": "mlp.router."},
        "alternating",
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
        {"rms_norm_eps": 1e-5, "rope_theta": 500000.0, "use_qk_norm": True},
        {"attn_temperature_tuning": True, "attn_scale": 0.1},
        {"chunked": "chunked_attention", "unrotated": "full_attention"},
        {"mlp.gate.": "mlp.router.", "mlp.": "feed_forward."},
        "halves",
    ),
    Family(
        "qwen3_5_text", "Qwen3_5ForCausalLM", _DECODER | _QWEN3_5, _QWEN3_5_FIXED, layer_types=_QWEN3_5_LAYERS
    ),
    Family(
        "qwen3_5_moe_text",
        "Qwen3_5MoeForCausalLM",
        _ROUTED
        | _QWEN3_5
        | {"moe.experts": "num_experts", "moe.shared_ffn_hidden_size": "shared_expert_intermediate_size"},
        _QWEN3_5_FIXED | {"moe.shared_gate": True},
        {"intermediate_size": 0},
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
        },
        {"mixers": ["mamba"], "ffn_hidden_size": 0, "num_heads": 1},
        {"n_groups": 8},
        {"use_bias": False, "use_conv_bias": True},
        renames={
            "model.norm": "model.norm_f",
            "model.": "backbone.",
            "embed_tokens": "embeddings",
            "input_layernorm": "norm",
        },
    ),
)
