"""Mistral, and Ministral 3."""

from primus_core.model.description import Model
from primus_core.model.family import Family
from primus_core.model.rotary_config import Config, Rope


class OneWindow(Family):
    """Every layer has a sliding window, unless `sliding_window` is null."""

    names = Family.names | {"window": "sliding_window"}
    nulls = Family.nulls | {"sliding_window": None}
    layer_types = {"sliding": "sliding_attention", "attention": "full_attention"}

    def read(self, config: Config) -> Config:
        fields = super().read(config)
        return fields | {"mixers": ["sliding" if "window" in fields else "attention"]}

    def write(self, model: Model) -> Config:
        return super().write(model) | {"sliding_window": model.window}


class Mistral(OneWindow):
    model_type, architecture = "mistral", "MistralForCausalLM"
    general = True
    defaults = Family.defaults | {"num_key_value_heads": 8, "sliding_window": 4096}
    defaults |= {"max_position_embeddings": 131072}


_BETA, _SPAN = "llama_4_scaling_beta", "original_max_position_embeddings"
_YARN = {
    "type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    _SPAN: 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}


class Ministral3(OneWindow):
    model_type, architecture = "ministral3", "Ministral3ForCausalLM"
    defaults = Family.defaults | {"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}
    defaults |= {
        "max_position_embeddings": 262144,
        "rope_parameters": _YARN | {_BETA: 0.1},
        "pad_token_id": 11,
    }

    def read_rope(self, config: Config) -> Config:
        fields, rope = super().read_rope(config), self.rope(config)
        if rope.get(_BETA):
            fields |= {"attention_temperature.scale": rope[_BETA], "attention_temperature.span": rope[_SPAN]}
        unsharpened = fields.get("rope_scaling.type") == "yarn" and _cancels(rope)
        return fields | ({"rope_scaling.mscale": 0.0} if unsharpened else {})

    def needed_rope(self, rope: Rope) -> Config:
        cancelled = {"mscale_all_dim": rope["mscale"], "attention_factor": 1} if _cancels(rope) else {}
        return super().needed_rope(rope) | cancelled

    def write_rope(self, model: Model) -> Config:
        """In the newer form, because only transformers 5 has this family."""
        temperature, scaling = model.attention_temperature, model.rope_scaling
        rope = {"rope_type": "default", "rope_theta": model.rope_theta}
        rope |= {_BETA: temperature.scale, _SPAN: temperature.span} if temperature else {_BETA: 0.0, _SPAN: 1}
        rope |= {"mscale": 1.0, "mscale_all_dim": 1.0} if scaling and not scaling.mscale else {}
        return {"rope_parameters": rope | super().write_rope(model).get("rope_scaling", {})}


def _cancels(rope: Rope) -> bool:
    """transformers divides YaRN's sharpening for `mscale` by that for `mscale_all_dim`."""
    return bool(rope.type == "yarn" and rope.get("mscale") and rope["mscale"] == rope.get("mscale_all_dim"))
