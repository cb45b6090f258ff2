"""Phi-3, Phi-3.5 and Phi-4."""

from primus_core.errors import ConfigError
from primus_core.model.description import Model
from primus_core.model.families.mistral import OneWindow
from primus_core.model.family import Family, Fused
from primus_core.model.rotary_config import Config, Rope

_LENGTH = "original_max_position_embeddings"


def fused_gate_up(model: Model) -> Fused:
    return Fused(
        "mlp.gate_up_proj", tuple((f"mlp.{each}_proj", model.ffn_hidden_size) for each in ("gate", "up"))
    )


class Phi3(OneWindow):
    model_type, architecture = "phi3", "Phi3ForCausalLM"
    defaults = Family.defaults | {"max_position_embeddings": 4096, _LENGTH: 4096, "rms_norm_eps": 1e-5}
    defaults |= {"pad_token_id": 32000}
    needs, partial_rotary = Family.needs | {"resid_pdrop": 0.0, "embd_pdrop": 0.0}, True

    def rope(self, config: Config) -> Rope:
        """Early configs have other names for LongRoPE."""
        if (rope := super().rope(config)).type not in ("default", "longrope", "su", "yarn"):
            raise ConfigError(f"the rope_type in its {rope.key} is {rope.type}, and Phi-3 has only longrope")
        renamed = {} if rope.type == "default" else {rope.key: config[rope.key] | {"rope_type": "longrope"}}
        return super().rope(config | renamed)

    def write_rope(self, model: Model) -> Config:
        """transformers 4 takes no key in `rope_scaling` but the type and the two lists."""
        config = super().write_rope(model)
        if not (scaling := config.get("rope_scaling")) or scaling["rope_type"] != "longrope":
            return config
        scaling["type"], config[_LENGTH] = scaling.pop("rope_type"), scaling.pop(_LENGTH)
        if scaling["factor"] == model.max_positions / config[_LENGTH]:
            del scaling["factor"]
        return config

    def fused(self, model: Model) -> list[Fused]:
        heads = {"q": model.num_heads, "k": model.num_kv_heads, "v": model.num_kv_heads}
        runs = tuple((f"self_attn.{name}_proj", count * model.head_dim) for name, count in heads.items())
        return [Fused("self_attn.qkv_proj", runs), fused_gate_up(model)]
