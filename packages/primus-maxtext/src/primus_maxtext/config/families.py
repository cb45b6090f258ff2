"""The networks that MaxText has a block for, each as the model keys that it fixes and those that it reads."""

import math
from dataclasses import dataclass, field
from typing import Any

from primus_core.backend import Model

_EVERY = (
    "preset from init init_std num_layers hidden_size ffn_hidden_size num_heads num_kv_heads head_dim "
    "vocab_size max_positions tie_embeddings norm_eps rope_theta rope_scaling rope_scaling.type "
    "rope_scaling.factor rope_scaling.original_positions rope_scaling.low_freq_factor "
    "rope_scaling.high_freq_factor rope_scaling.truncate"
)
_ROUTED = f"{_EVERY} moe moe.experts moe.top_k moe.ffn_hidden_size moe.balance_loss moe.bias_update_rate"
_DEEPSEEK = (
    f"{_ROUTED} moe.shared_ffn_hidden_size moe.dense_layers moe.scale rope_scaling.mscale latent_attention "
    "latent_attention.q_rank latent_attention.kv_rank latent_attention.rope_dim latent_attention.value_dim"
)


@dataclass(frozen=True)
class Family:
    """A key of the model that is neither read nor fixed must keep its default."""

    name: str
    block: str
    reads: str
    fixed: dict[str, Any] = field(default_factory=dict)


# Llama and Mixtral run on Qwen's blocks. Their own fold the attention scale into the query weights, which
# changes what Adam and weight decay do to them.
DENSE = Family("a dense model", "qwen2", f"{_EVERY} qkv_bias qk_norm")
MIXTURE = Family("a plain mixture of experts", "qwen3_moe", f"{_ROUTED} qk_norm")
DEEPSEEK_V2 = Family("DeepSeek-V2's layers", "deepseek", _DEEPSEEK, {"moe.normalize": False})
DEEPSEEK_V3 = Family(
    "DeepSeek-V3's layers",
    "deepseek",
    f"{_DEEPSEEK} moe.groups moe.top_groups",
    {"moe.score": "sigmoid", "moe.expert_bias": True},
)
GPT_OSS = Family(
    "gpt-oss's layers",
    "gpt_oss",
    f"{_ROUTED} window moe.swiglu_limit",
    {"mixers": ("sliding", "attention"), "qkv_bias": True, "output_bias": True, "attention_sinks": True}
    | {"moe.linear_bias": True},
)
LLAMA_4 = Family(
    "Llama 4's layers",
    "llama4",
    f"{_ROUTED} mixers window qk_l2_norm moe.shared_ffn_hidden_size moe.every",
    {"rope_adjacent": True, "moe.score": "sigmoid", "moe.normalize": False, "moe.weigh_inputs": True},
)


def family(model: Model) -> Family:
    """The nearest. `check_limits` refuses a model that does not fit it."""
    if not model.moe:
        return DENSE
    if model.latent_attention:
        return DEEPSEEK_V3 if model.moe.score == "sigmoid" else DEEPSEEK_V2
    if model.moe.weigh_inputs:
        return LLAMA_4
    return GPT_OSS if model.moe.swiglu_limit else MIXTURE


def cycle(model: Model) -> int:
    """The layers after which their kinds repeat. MaxText scans over blocks of that many."""
    return math.lcm(len(model.mixers), model.moe.every if model.moe else 1)
