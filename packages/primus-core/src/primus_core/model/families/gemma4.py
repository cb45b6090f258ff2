"""Gemma 4's language model, dense and with experts."""

from primus_core.errors import ConfigError
from primus_core.model.description import Model
from primus_core.model.families.gemma import Gemma
from primus_core.model.family import FULL, SLIDING, Family, RopeByLayer, unsupported
from primus_core.model.rotary_config import Config, Rope

_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_OVERRIDES = "per_layer_config"


class Gemma4(Gemma, RopeByLayer):
    model_type, architecture = "gemma4_text", "Gemma4ForCausalLM"
    names = Gemma.names | {"logit_softcap": "final_logit_softcapping"}
    part_names = {"moe.experts": "num_experts", "moe.top_k": "top_k_experts"}
    part_names |= {
        "moe.ffn_hidden_size": "moe_intermediate_size",
        "moe.shared_ffn_hidden_size": "intermediate_size",
    }
    names |= {
        "per_layer_input_size": "hidden_size_per_layer_input",
        "kv_shared_layers": "num_kv_shared_layers",
    }
    fixed = Gemma.fixed | {
        "qk_norm": True,
        "value_norm": True,
        "layer_scalars": True,
        "attention_multiplier": 1.0,
    }
    defaults = Gemma.defaults | {"vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512}
    defaults |= {"global_head_dim": 512, "hidden_size_per_layer_input": 256, "pad_token_id": 0}
    defaults |= {"vocab_size_per_layer_input": 262144}
    nulls = Family.nulls | dict.fromkeys(
        ("final_logit_softcapping", "hidden_size_per_layer_input", "num_kv_shared_layers")
    )
    rewritten, period, stacked_experts = (_OVERRIDES,), 6, "untransposed"
    renames = Gemma.renames | {
        "layers.0.per_layer.table": "embed_tokens_per_layer",
        "layers.0.per_layer.stream_projection": "per_layer_model_projection",
        "layers.0.per_layer.stream_norm": "per_layer_projection_norm",
        "per_layer.post_norm": "post_per_layer_input_norm",
        "per_layer.input_gate": "per_layer_input_gate",
        "per_layer.projection": "per_layer_projection",
        "mlp.gate.": "router.proj.",
        "mlp.router_norm.weight": "router.scale",
        "mlp.per_expert_scale": "router.per_expert_scale",
        "mlp.experts": "experts",
        "mlp.shared_expert.": "mlp.",
        "mlp.shared_pre_norm": "pre_feedforward_layernorm",
        "mlp.shared_post_norm": "post_feedforward_layernorm_1",
        "mlp.routed_pre_norm": "pre_feedforward_layernorm_2",
        "mlp.routed_post_norm": "post_feedforward_layernorm_2",
    }

    def has_part(self, part: str, config: Config) -> bool:
        return bool(config.get("enable_moe_block"))

    def mixers(self, config: Config) -> list[str]:
        """transformers makes the last layer a full one."""
        return [*super().mixers(config)[:-1], "attention"]

    def read(self, config: Config) -> Config:
        fields, own = super().read(config), self._overrides(config)
        return fields | {
            "global_attention.head_dim": own.get("head_dim", fields.get("head_dim")),
            "global_attention.num_kv_heads": own.get("num_key_value_heads") or config["num_key_value_heads"],
            "global_attention.keys_as_values": bool(config.get("attention_k_eq_v")),
            "double_wide_mlp": bool(config.get("use_double_wide_mlp") and fields.get("kv_shared_layers")),
            **({"moe.branch_norms": True} if "moe.experts" in fields else {}),
        }

    def write(self, model: Model) -> Config:
        config: Config = super().write(model) | {"enable_moe_block": bool(model.moe)}
        config |= {
            "use_double_wide_mlp": model.double_wide_mlp,
            "vocab_size_per_layer_input": model.vocab_size,
        }
        if not (wide := model.global_attention):
            return config
        config |= {"global_head_dim": wide.head_dim, "attention_k_eq_v": wide.keys_as_values}
        config["num_global_key_value_heads"] = wide.num_kv_heads
        if not wide.keys_as_values and wide.num_kv_heads != model.num_kv_heads:
            own = {"head_dim": wide.head_dim, "num_key_value_heads": wide.num_kv_heads}
            config[_OVERRIDES] = {str(n): own for n, kind in enumerate(config["layer_types"]) if kind == FULL}
        return config

    def needed(self, config: Config, model: Model) -> Config:
        needed = {"vocab_size_per_layer_input": model.vocab_size} if model.per_layer_input_size else {}
        needed |= {"use_double_wide_mlp": False} if model.moe and model.kv_shared_layers else {}
        return super().needed(config, model) | needed | {_OVERRIDES: config.get(_OVERRIDES)}

    def check(self, config: Config) -> None:
        super().check(config)
        if config.get("rope_scaling"):
            raise unsupported("rope_scaling", config["rope_scaling"], None, ". Use rope_parameters.")
        if config.get("use_bidirectional_attention") == "all":
            raise unsupported("use_bidirectional_attention", "all", "vision")

    def rope(self, config: Config, layer_type: str = FULL) -> Rope:
        own = {"rope_parameters": config.get("rope_parameters") or _ROPE, "rope_scaling": None}
        return super().rope(config | own, layer_type)

    def read_rope(self, config: Config) -> Config:
        if (rope := self.rope(config)).type != "proportional":
            return rope.fields()
        return {
            "rope_theta": rope["rope_theta"],
            "global_attention.rotated_share": rope.get("partial_rotary_factor", 1),
        }

    def needed_rope(self, rope: Rope) -> Config:
        return {"factor": 1} if rope.type == "proportional" else super().needed_rope(rope)

    def write_rope(self, model: Model) -> Config:
        share = model.global_attention.rotated_share if model.global_attention else 1.0
        full = super().write_rope(model).get("rope_scaling") or _ROPE[FULL] | {"partial_rotary_factor": share}
        sliding = _ROPE[SLIDING] | {"rope_theta": model.sliding_rope_theta or model.rope_theta}
        return {"rope_parameters": {SLIDING: sliding, FULL: full | {"rope_theta": model.rope_theta}}}

    def _overrides(self, config: Config) -> Config:
        """What the full layers have in the place of the config's own keys."""
        if _OVERRIDES not in config:
            heads = config.get("num_global_key_value_heads") if config.get("attention_k_eq_v") else None
            return {"head_dim": config["global_head_dim"], "num_key_value_heads": heads}
        given = {int(layer): own for layer, own in dict(config[_OVERRIDES] or {}).items() if own}
        full = [layer for layer, mixer in enumerate(self.mixers(config)) if mixer == "attention"]
        own: Config = given.get(full[-1], {})
        if given != dict.fromkeys(full if own else (), own) or own.keys() - {
            "head_dim",
            "num_key_value_heads",
        }:
            raise ConfigError(f"its {_OVERRIDES} must give all {FULL} layers, and no others, the same heads")
        return own
