"""Llama 4's language model."""

from primus_core.model.description import Model
from primus_core.model.family import Hybrid, Routed
from primus_core.model.rotary_config import Config


class Llama4(Hybrid, Routed):
    model_type, architecture = "llama4_text", "Llama4ForCausalLM"
    names = Routed.names | {"window": "attention_chunk_size", "qk_l2_norm": "use_qk_norm"}
    names |= {"ffn_hidden_size": "intermediate_size_mlp", "moe.shared_ffn_hidden_size": "intermediate_size"}
    names |= {"moe.every": "interleave_moe_layer_step"}
    fixed = {"rope_adjacent": True, "moe.score": "sigmoid", "moe.normalize": False, "moe.weigh_inputs": True}
    defaults = Routed.defaults | {"num_key_value_heads": 8, "head_dim": 128, "use_qk_norm": True}
    defaults |= {"num_experts_per_tok": 1, "interleave_moe_layer_step": 1, "rms_norm_eps": 1e-5}
    defaults |= {"no_rope_layer_interval": 4, "attention_chunk_size": 8192, "floor_scale": 8192}
    defaults |= {"max_position_embeddings": 131072, "rope_theta": 500000.0}
    nulls = Routed.nulls | {"use_qk_norm": False}
    needs = Routed.needs | {"attn_temperature_tuning": True, "attn_scale": 0.1, "router_jitter_noise": 0.0}
    layer_types = {"chunked": "chunked_attention", "unrotated": "full_attention"}
    interval = "no_rope_layer_interval"
    renames = {"mlp.gate.": "mlp.router.", "mlp.": "feed_forward."}
    stacked_experts, peft_swaps_stacks = "halves", True

    def mixers(self, config: Config) -> list[str]:
        listed = (config.get("no_rope_layers") or [])[: config["num_hidden_layers"]]
        mixers = ["chunked" if rotated else "unrotated" for rotated in listed]
        return mixers or super().mixers(config | {"layer_types": None})

    def write(self, model: Model) -> Config:
        rotated = [int(model.mixer(layer) == "chunked") for layer in range(model.num_layers)]
        return super().write(model) | self.needed({}, model) | {"no_rope_layers": rotated}

    def needed(self, config: Config, model: Model) -> Config:
        return super().needed(config, model) | {
            "floor_scale": model.window,
            "moe_layers": model.expert_layers,
        }

    def loaded_name(self, name: str, multimodal: bool) -> str:
        return "language_model." * multimodal + self.stored_name(name)
