"""LFM2 and LFM2.5, dense and with experts."""

from primus_core.model.description import Model
from primus_core.model.family import FULL, Family, Hybrid
from primus_core.model.rotary_config import Config


class _Lfm2(Hybrid):
    names = Family.names | {"norm_eps": "norm_eps"}
    part_names = {"short_conv.width": "conv_L_cache"}
    fixed: Config = {"qk_norm": True}
    defaults = Family.defaults | {
        "num_key_value_heads": 8,
        "norm_eps": 1e-5,
        "conv_L_cache": 3,
        "rope_theta": 1e6,
    }
    defaults |= {"max_position_embeddings": 128000, "tie_word_embeddings": True, "pad_token_id": 0}
    needs = {"conv_bias": False}
    aliases = {"tie_embedding": "tie_word_embeddings"}
    layer_types = {"short_conv": "conv", "attention": FULL}
    renames = {"input_layernorm": "operator_norm", "post_attention_layernorm": "ffn_norm", "conv1d": "conv"}
    renames |= {"o_proj": "out_proj", "q_norm": "q_layernorm", "k_norm": "k_layernorm"}
    renames |= {"model.norm": "model.embedding_norm", "gate.e_score_correction_bias": "expert_bias"}
    renames |= {"mlp.": "feed_forward.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}

    def has_part(self, part: str, config: Config) -> bool:
        return part in self.mixers(config)

    def mixers(self, config: Config) -> list[str]:
        if config.get("layer_types"):
            return super().mixers(config)
        full, layers = config.get("full_attn_idxs"), range(config["num_hidden_layers"])
        return ["attention" if full is None or layer in full else "short_conv" for layer in layers]

    def loaded_name(self, name: str, multimodal: bool) -> str:
        """transformers gives the stacks of experts our names."""
        stack, found, rest = name.partition(".experts.")
        return super().loaded_name(stack + found, multimodal) + rest


class Lfm2(_Lfm2):
    model_type, architecture = "lfm2", "Lfm2ForCausalLM"
    defaults = _Lfm2.defaults | {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0}
    defaults |= {"block_multiple_of": 256, "intermediate_size": 12288}
    aliases = _Lfm2.aliases | {"block_ff_dim": "intermediate_size"}
    rewritten = ("full_attn_idxs",)

    def read(self, config: Config) -> Config:
        fields = super().read(config)
        if config["block_auto_adjust_ff_dim"]:
            width = int(2 * fields["ffn_hidden_size"] / 3)
            if (factor := config["block_ffn_dim_multiplier"]) is not None:
                width = -(-int(factor * width) // config["block_multiple_of"]) * config["block_multiple_of"]
            fields["ffn_hidden_size"] = width
        return fields

    def write(self, model: Model) -> Config:
        """vLLM reads the widths under names of their own."""
        widths = {
            "block_ff_dim": model.ffn_hidden_size,
            "block_dim": model.hidden_size,
            "conv_dim": model.hidden_size,
        }
        return super().write(model) | widths | {"block_auto_adjust_ff_dim": False}


class Lfm2Moe(_Lfm2):
    model_type, architecture = "lfm2_moe", "Lfm2MoeForCausalLM"
    names = _Lfm2.names | {
        "moe.experts": "num_experts",
        "moe.top_k": "num_experts_per_tok",
        "moe.ffn_hidden_size": "moe_intermediate_size",
        "moe.dense_layers": "num_dense_layers",
        "moe.expert_bias": "use_expert_bias",
        "moe.scale": "routed_scaling_factor",
        "moe.normalize": "norm_topk_prob",
    }
    fixed = _Lfm2.fixed | {"moe.score": "sigmoid"}
    defaults = _Lfm2.defaults | {"num_experts_per_tok": 4, "num_dense_layers": 2, "use_expert_bias": True}
    defaults |= {"routed_scaling_factor": 1.0, "norm_topk_prob": True}
