"""The model description in MaxText's terms."""

from typing import Any

from primus_core.backend import Model
from primus_maxtext.config.families import DEEPSEEK_V3, GEMMA_2, GEMMA_4, GPT_OSS, LLAMA_4, cycle, family


def architecture(model: Model) -> dict[str, Any]:
    """What the aliases do not cover."""
    plain = {
        "decoder_block": family(model).block,
        "inhomogeneous_layer_cycle_interval": cycle(model),
        "mlp_activations": ["silu", "linear"],
        "normalize_embedding_logits": False,
        "enable_dropout": False,
    }
    return plain | _rotation(model) | _deepseek(model) | _gpt_oss(model) | _llama_4(model) | _gemma(model)


def _rotation(model: Model) -> dict[str, Any]:
    """Core gives the frequencies, so these decide only the pairing of channels and YaRN's sharpening."""
    yarn = model.rope_scaling if model.rope_scaling and model.rope_scaling.type == "yarn" else None
    adjacent = bool(model.latent_attention) or model.rope_adjacent
    if not (yarn or adjacent):
        return {}
    return {
        "rope_type": "yarn",
        "rope_direct_position_freqs": True,
        "rope_interleave": adjacent,
        "rope_attention_scaling": not model.latent_attention,  # MLA sharpens its own logits
        "rope_factor": int(yarn.factor) if yarn else 1,
        "mscale": yarn.mscale if yarn else 1.0,
    }


def _deepseek(model: Model) -> dict[str, Any]:
    latent, moe = model.latent_attention, model.moe
    if not (latent and moe):
        return {}
    # MaxText picks V3's routing by the model's name. The shape in that file is all overridden.
    named = {"model_name": "deepseek3-tiny", "override_model_config": True}
    return (named if family(model) is DEEPSEEK_V3 else {}) | {
        "attention_type": "mla",
        "q_lora_rank": latent.q_rank or 0,
        "kv_lora_rank": latent.kv_rank,
        "qk_nope_head_dim": model.head_dim,
        "qk_rope_head_dim": latent.rope_dim,
        "v_head_dim": latent.value_dim,
        "first_num_dense_layers": moe.dense_layers,
        "shared_experts": moe.shared_ffn_hidden_size // moe.ffn_hidden_size,
        "routed_score_func": moe.score,
        "routed_scaling_factor": moe.scale,
        "routed_bias": moe.expert_bias,
        "routed_bias_update_rate": moe.bias_update_rate if moe.expert_bias else 0.0,
        "n_routing_groups": moe.groups if moe.top_groups < moe.groups else -1,
        "topk_routing_group": moe.top_groups if moe.top_groups < moe.groups else -1,
    }


def _gpt_oss(model: Model) -> dict[str, Any]:
    if family(model) is not GPT_OSS or not model.moe:
        return {}
    return {
        "sliding_window_size": model.window,
        "attention_sink": True,
        "routed_bias": True,
        "mlp_bias": True,
        "mlp_activations": ["sigmoid", "linear"],
        "mlp_activations_limit": model.moe.swiglu_limit,
    }


def _llama_4(model: Model) -> dict[str, Any]:
    if family(model) is not LLAMA_4 or not model.moe:
        return {}
    return {
        "nope_layer_interval": len(model.mixers),
        "chunk_attn_window_size": model.window,
        "temperature_tuning": True,
        "use_qk_norm": model.qk_l2_norm,
        "interleave_moe_layer_step": model.moe.every,
        "shared_experts": model.moe.shared_ffn_hidden_size // model.moe.ffn_hidden_size,
    }


def _gemma(model: Model) -> dict[str, Any]:
    if not family(model).block.startswith("gemma"):
        return {}
    settings: dict[str, Any] = {
        "mlp_activations": ["gelu", "linear"],
        "use_post_attn_norm": True,
        "use_post_ffw_norm": True,
        "sliding_window_size": model.window or 0,
        "final_logits_soft_cap": model.logit_softcap or 0.0,
    }
    if family(model) is GEMMA_2:  # each of its layers is two of ours
        settings["base_num_decoder_layers"] = model.num_layers // 2
    if family(model) is GEMMA_4:
        settings |= {"v_norm_with_scale": False, "global_rope_proportion": 1.0}
    if wide := model.global_attention:
        settings |= {"global_head_dim": wide.head_dim, "global_num_kv_heads": wide.num_kv_heads}
        settings["share_kv_projections"] = wide.keys_as_values
    return settings | ({"shared_experts": 1, "norm_topk_prob": True} if model.moe else {})
