"""MiniMax-M2 to M2.7."""

from primus_core.model.description import Model
from primus_core.model.families.mixtral import Mixtral
from primus_core.model.family import Routed
from primus_core.model.rotary_config import Config


class MiniMaxM2(Mixtral):
    model_type, architecture = "minimax_m2", "MiniMaxM2ForCausalLM"
    fixed = {"qk_norm_across_heads": True, "moe.score": "sigmoid", "moe.expert_bias": True}
    defaults = Routed.defaults | {"num_key_value_heads": 8, "head_dim": 128, "rope_theta": 5e6}
    defaults |= {"max_position_embeddings": 196608}
    needs = Mixtral.needs | {"scoring_func": "sigmoid", "use_routing_bias": True, "use_qk_norm": True}
    renames = {"gate.e_score": "e_score"} | Mixtral.renames
    partial_rotary = True

    def completed(self, given: Config) -> Config:
        config = super().completed(given)
        rotated, width = config.get("rotary_dim"), config["head_dim"]
        sized = isinstance(rotated, int) and isinstance(width, int) and width
        return ({"partial_rotary_factor": rotated / width} if sized else {}) | config

    def write_rope(self, model: Model) -> Config:
        return super().write_rope(model) | {"rotary_dim": model.rotary_dim}
