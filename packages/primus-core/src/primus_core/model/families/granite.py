"""Granite 3 and 4.1: Llama, with four constant factors."""

from primus_core.model.description import Model
from primus_core.model.family import Family
from primus_core.model.rotary_config import Config

_FACTORS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")


class Granite(Family):
    model_type, architecture = "granite", "GraniteForCausalLM"
    names = Family.names | {name: name for name in _FACTORS}
    defaults = Family.defaults | {"max_position_embeddings": 2048} | dict.fromkeys(_FACTORS, 1.0)

    def write(self, model: Model) -> Config:
        return super().write(model) | {
            "attention_multiplier": model.attention_multiplier or model.head_dim**-0.5
        }
