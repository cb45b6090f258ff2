"""SmolLM3: Llama, with NoPE in some layers."""

from primus_core.errors import ConfigError
from primus_core.model.description import Model
from primus_core.model.family import FULL, Family, Hybrid
from primus_core.model.rotary_config import Config


class SmolLM3(Hybrid):
    model_type, architecture = "smollm3", "SmolLM3ForCausalLM"
    defaults = Family.defaults | {"num_key_value_heads": 4, "no_rope_layer_interval": 4, "rope_theta": 2e6}
    defaults |= {"tie_word_embeddings": True, "pad_token_id": 128004}
    layer_types, interval = {"attention": FULL, "nope": FULL}, "no_rope_layer_interval"

    def mixers(self, config: Config) -> list[str]:
        if (listed := config.get("no_rope_layers")) is None:
            return super().mixers(config | {"layer_types": None})
        if len(listed) < config["num_hidden_layers"]:
            raise ConfigError("its no_rope_layers is shorter than its num_hidden_layers")
        return ["attention" if rotated else "nope" for rotated in listed[: config["num_hidden_layers"]]]

    def write(self, model: Model) -> Config:
        rotated = [int(model.mixer(layer) != "nope") for layer in range(model.num_layers)]
        return super().write(model) | {"no_rope_layers": rotated}
