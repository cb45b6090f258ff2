"""OLMo 2 and Olmo 3."""

from primus_core.model.description import Model
from primus_core.model.family import FULL, SLIDING, Family, RopeByLayer, unsupported
from primus_core.model.rotary_config import Config

_THETA = 500000.0


class Olmo2(Family):
    model_type, architecture = "olmo2", "Olmo2ForCausalLM"
    fixed = {"qk_norm_across_heads": True, "pre_norms": False, "post_norms": True}
    defaults = Family.defaults | {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "pad_token_id": 1}
    renames = {"post_mixer_layernorm": "post_attention_layernorm"}


class Olmo3(RopeByLayer, Olmo2):
    model_type, architecture = "olmo3", "Olmo3ForCausalLM"
    names = Family.names | {"window": "sliding_window"}
    defaults = Olmo2.defaults | {"sliding_window": 4096, "rope_theta": _THETA}
    period = 4

    def check(self, config: Config) -> None:
        super().check(config)
        own = (config.get("rope_parameters") or {}).get(SLIDING) or {}
        if "rope_theta" not in own and config["rope_theta"] != _THETA:
            hint = (
                ", as transformers 4 gives another to the sliding layers and 5 does not. Use rope_parameters."
            )
            raise unsupported("rope_theta", config["rope_theta"], _THETA, hint)

    def write_rope(self, model: Model) -> Config:
        older, sliding = super().write_rope(model), model.sliding_rope_theta or model.rope_theta
        if model.rope_theta == sliding == _THETA:
            return older
        full = {"rope_type": "default", "rope_theta": model.rope_theta} | older.get("rope_scaling", {})
        return {"rope_parameters": {SLIDING: {"rope_type": "default", "rope_theta": sliding}, FULL: full}}
