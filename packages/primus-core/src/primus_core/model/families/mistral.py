"""Mistral: Llama, with a sliding window in every layer unless `sliding_window` is null."""

from primus_core.model.description import Model
from primus_core.model.family import Family
from primus_core.model.rotary_config import Config


class Mistral(Family):
    model_type, architecture = "mistral", "MistralForCausalLM"
    names = Family.names | {"window": "sliding_window"}
    defaults = Family.defaults | {"num_key_value_heads": 8, "sliding_window": 4096}
    defaults |= {"max_position_embeddings": 131072}
    nulls = Family.nulls | {"sliding_window": None}
    layer_types = {"sliding": "sliding_attention", "attention": "full_attention"}

    def read(self, config: Config) -> Config:
        fields = super().read(config)
        return fields | {"mixers": ["sliding" if "window" in fields else "attention"]}

    def write(self, model: Model) -> Config:
        return super().write(model) | {"sliding_window": model.window}
