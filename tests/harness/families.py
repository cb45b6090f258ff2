"""A shrunken form of each family of models, as overrides of its preset."""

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
