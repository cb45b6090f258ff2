"""The networks that MaxText has a block for, each as the features that it has and the keys that it fixes."""

import math
from dataclasses import dataclass, field
from typing import Any

from primus_core.backend import Model

_ROUTED = "Attention Attention.scale MoE"
_DEEPSEEK = "MLA MLA.q_rank MLP MoE MoE.shared_expert Router.scale"


@dataclass(frozen=True)
class DecoderBlock:
    name: str
    block: str
    features: str
    fixed: dict[str, Any] = field(default_factory=dict)
    """The keys of the features that the block cannot go without, and of its pattern of layers."""


# Llama and Mixtral run on Qwen's blocks. Their own fold the attention scale into the query weights, which
# changes what Adam and weight decay do to them.
DENSE = DecoderBlock(
    "a dense model", "qwen2", "Attention Attention.scale Attention.qkv_bias Attention.qk_norm=rms MLP"
)
MIXTURE = DecoderBlock("a plain mixture of experts", "qwen3_moe", f"{_ROUTED} Attention.qk_norm=rms")
DEEPSEEK_V2 = DecoderBlock(
    "DeepSeek-V2's layers",
    "deepseek",
    f"{_DEEPSEEK} Router.normalize=False",
    {"moe.normalize": False, "moe.every": 1},
)
DEEPSEEK_V3 = DecoderBlock(
    "DeepSeek-V3's layers",
    "deepseek",
    f"{_DEEPSEEK} Router.score=sigmoid Router.expert_bias Router.groups Router.top_groups",
    {"moe.expert_bias": True, "moe.every": 1},
)
GPT_OSS = DecoderBlock(
    "gpt-oss's layers",
    "gpt_oss",
    f"{_ROUTED} Attention.window Attention.qkv_bias Attention.output_bias Attention.sinks "
    "MoE.swiglu_limit MoE.linear_bias Router.linear_bias",
    {"mixers": ("sliding", "attention"), "qkv_bias": True, "output_bias": True, "attention_sinks": True}
    | {"moe.linear_bias": True},
)
LLAMA_4 = DecoderBlock(
    "Llama 4's layers",
    "llama4",
    f"{_ROUTED} Attention.chunk Attention.rotary=None Attention.temperature_span Attention.qk_norm=l2 "
    "Rotary.adjacent MLP MoE.shared_expert MoE.weigh_inputs Router.score=sigmoid Router.normalize=False",
    {"rope_adjacent": True, "moe.score": "sigmoid", "moe.normalize": False, "moe.dense_layers": 0},
)


def family(model: Model) -> DecoderBlock:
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
