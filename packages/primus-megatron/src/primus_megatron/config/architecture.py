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
        # Enough for it to form the expert groups.
        settings |= {
            "num_experts": moe.experts,
            "moe_ffn_hidden_size": moe.ffn_hidden_size,
            "moe_router_topk": moe.top_k,
            "moe_router_score_function": "sigmoid",  # it builds no router, and this passes its checks for any top_k
            "moe_grouped_gemm": False,
        }
    return settings
