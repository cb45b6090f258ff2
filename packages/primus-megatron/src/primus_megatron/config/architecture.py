"""The model description in Megatron's terms."""

from fnmatch import fnmatchcase
from typing import Any

from primus_core.backend import Experiment, Model

# Megatron's other ways to change the network. Weights, exports and FLOP counts follow the description,
# so these may only be set to the value that they already have.
PLAIN: dict[str, Any] = {
    "squared_relu": False,
    "quick_geglu": False,
    "glu_linear_offset": 0.0,
    "activation_func_clamp_value": None,
    "activation_func_tanh_clamp_scale": None,
    "activation_func_tanh_clamp_scale_linear": None,
    "layernorm_zero_centered_gamma": False,
    "rotary_percent": 1.0,
    "rotary_interleaved": False,
    "no_rope_freq": None,
    "qk_l2_norm": False,
    "attention_output_gate": False,
    "attn_logit_softcapping": None,
    "softmax_type": "vanilla",
    "window_size": None,
    "window_attn_skip_freq": None,
    "multi_latent_attention": False,
    "experimental_attention_variant": None,
    "hybrid_layer_pattern": None,
    "hybrid_override_pattern": None,
    "is_hybrid_model": False,
    "num_experts": None,
    "use_mup": False,
    "enable_mhc_connections": False,
}

# Keys that tune a kind of layer, for saying that they have no effect on a model without it.
_PARTS = {
    "experts": "moe_* expert_* *_moe_* *shared_expert* ep_overlap_*",
    "linear attention": "linear_* gdn_* gdp_*",
    "Mamba layers": "mamba_* *_mamba_*",
    "latent attention": "*_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim mla_* *_mla_* *_latent_*",
    "sparse attention": "dsa_* csa_* output_projection_*",
    "hyper-connections": "mhc_* use_fused_mhc",
    "muP": "mup_*",
    "YaRN scaling": "yarn_* mscale* rotary_scaling_factor original_max_position_embeddings rope_type",
    "three-axis positions": "mrope_section",
}


def architecture(model: Model) -> dict[str, Any]:
    """What the aliases do not cover."""
    return {
        "group_query_attention": True,
        "normalization": "RMSNorm",
        "swiglu": True,
        "add_bias_linear": False,
        "position_embedding_type": "rope",
    }


def unused_keys(experiment: Experiment) -> list[str]:
    notes = []
    for part, patterns in _PARTS.items():
        keys = [key for key in experiment.native if any(fnmatchcase(key, each) for each in patterns.split())]
        if keys:
            notes.append(f"this model has no {part}, so these have no effect: {', '.join(keys)}")
    return notes
