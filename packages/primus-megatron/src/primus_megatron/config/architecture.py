"""The model description in Megatron's terms."""

from typing import Any

from primus_core.backend import Model


def architecture(model: Model) -> dict[str, Any]:
    """What Megatron must know beyond the aliases. Our layers read the description itself."""
    settings: dict[str, Any] = {
        "group_query_attention": True,
        "normalization": "RMSNorm",
        "swiglu": True,
        "add_bias_linear": False,
        "position_embedding_type": "rope",
    }
    if moe := model.moe:
        # Enough for it to form the expert groups and to move the expert bias.
        settings |= {
            "num_experts": moe.experts,
            "moe_ffn_hidden_size": moe.ffn_hidden_size,
            "moe_router_topk": moe.top_k,
            "moe_router_score_function": "sigmoid",  # it allows the bias only with this, and builds no router
            "moe_router_enable_expert_bias": moe.expert_bias,
            "moe_router_bias_update_rate": moe.bias_update_rate,
            "moe_grouped_gemm": False,
            "expert_tensor_parallel_size": 1,
        }
    return settings


def beyond_stock(model: Model) -> str | None:
    """The first key, if any, that asks for more than Megatron's own dense layers can do."""
    parts = ("moe", "latent_attention", "window", "delta_net", "mamba", "rope_sections", "rope_adjacent")
    options = ("output_bias", "qk_l2_norm", "attention_gate", "attention_sinks", "zero_centered_norms")
    asked = {name: bool(getattr(model, name)) for name in (*parts, *options)} | {
        "rope_fraction": model.rope_fraction < 1,
        "rope_scaling": model.rope_scaling is not None and model.rope_scaling.type == "yarn",
        "ffn_hidden_size": not model.ffn_hidden_size,
    }
    return next((f"model.{name}" for name, needed in asked.items() if needed), None)
