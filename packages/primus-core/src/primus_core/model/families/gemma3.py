"""Gemma 3's language model."""

from primus_core.errors import ConfigError
from primus_core.model.description import Model
from primus_core.model.family import Family, Hybrid
from primus_core.model.rotary_config import Config, Rope

_SLIDING, _FULL = "sliding_attention", "full_attention"


class Gemma3(Hybrid):
    model_type, architecture = "gemma3_text", "Gemma3ForCausalLM"
    names = Family.names | {"window": "sliding_window", "query_pre_attn_scalar": "query_pre_attn_scalar"}
    fixed = dict.fromkeys(("qk_norm", "zero_centered_norms", "post_norms", "scale_embeddings"), True)
    fixed |= {"activation": "geglu"}
    # The multimodal models' configs leave out whatever has its default.
    defaults = Family.defaults | {"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216}
    defaults |= {"num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
    defaults |= {"query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6}
    defaults |= {"max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
    defaults |= {"tie_word_embeddings": True}
    needs = {"hidden_activation": "gelu_pytorch_tanh", "use_bidirectional_attention": False}
    needs |= {"attn_logit_softcapping": None, "final_logit_softcapping": None}
    layer_types, interval = {"sliding": _SLIDING, "attention": _FULL}, "sliding_window_pattern"
    # Our `post_attention_layernorm` is Llama's, which comes before the MLP.
    renames = {"post_attention_layernorm": "pre_feedforward_layernorm"}
    renames |= {"post_mixer_layernorm": "post_attention_layernorm"}

    def read(self, config: Config) -> Config:
        fields, local = super().read(config), self.rope(config, _SLIDING)
        return fields | ({"sliding_rope_theta": local["rope_theta"]} if "window" in fields else {})

    def write(self, model: Model) -> Config:
        config, listed = super().write(model), self.layer_names(model)
        if _FULL in listed:  # older versions of transformers read the interval, and not the list
            config[self.interval] = listed.index(_FULL) + 1
        config["query_pre_attn_scalar"] = model.query_pre_attn_scalar or model.head_dim
        return config | {"rope_local_base_freq": model.sliding_rope_theta or model.rope_theta}

    def check(self, config: Config) -> None:
        super().check(config)
        if (local := self.rope(config, _SLIDING)).type != "default":
            raise ConfigError(f"its rope_parameters scales {_SLIDING}, and Primus scales only {_FULL}")
        if (scaling := config.get("rope_scaling")) and "rope_type" not in scaling:
            raise ConfigError(
                "its rope_scaling has no rope_type, so transformers 4 and 5 read it in different ways"
            )
        local.require(self.needed_rope(local))

    def rope(self, config: Config, layer_type: str = _FULL) -> Rope:
        """Each type of layer has its own settings. `rope_scaling` is only for the full attention."""
        by_type = config.get("rope_parameters") or {}
        if not {*by_type} <= {_SLIDING, _FULL}:
            raise ConfigError(f"its rope_parameters should have only the keys {_SLIDING} and {_FULL}")
        own = {"rope_parameters": dict(dict(by_type).get(layer_type) or {})}
        if layer_type == _FULL and config.get("rope_scaling"):
            own["rope_scaling"] = own["rope_parameters"] | config["rope_scaling"]
        shared = {key: config.get(key) for key in ("max_position_embeddings", "partial_rotary_factor")}
        theta = config["rope_theta" if layer_type == _FULL else "rope_local_base_freq"]
        return Rope(shared | own | {"rope_theta": theta}, {})
