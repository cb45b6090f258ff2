"""Qwen3, dense and with experts."""

from primus_core.model.family import Family, Routed


class Qwen3(Family):
    model_type, architecture = "qwen3", "Qwen3ForCausalLM"
    general = True
    fixed = {"qk_norm": True}
    defaults = Family.defaults | {"num_key_value_heads": 32, "head_dim": 128}


class Qwen3Moe(Routed):
    model_type, architecture = "qwen3_moe", "Qwen3MoeForCausalLM"
    names = Routed.names | {"moe.experts": "num_experts", "moe.ffn_hidden_size": "moe_intermediate_size"}
    names |= {"moe.normalize": "norm_topk_prob", "moe.every": "decoder_sparse_step"}
    fixed = Qwen3.fixed
    defaults = Routed.defaults | {"num_key_value_heads": 4, "decoder_sparse_step": 1}
    nulls = Family.nulls | {"norm_topk_prob": False}
    needs = Family.needs | {"mlp_only_layers": []}
    aliases = {"num_local_experts": "num_experts"}
