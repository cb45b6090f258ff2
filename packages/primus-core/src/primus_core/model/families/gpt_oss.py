"""gpt-oss."""

from primus_core.model.description import Model
from primus_core.model.family import Hybrid, Routed
from primus_core.model.parts import RopeScaling
from primus_core.model.rotary_config import Config, scaling_config

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Hybrid, Routed):
    model_type, architecture = "gpt_oss", "GptOssForCausalLM"
    names = Routed.names | {"window": "sliding_window", "moe.swiglu_limit": "swiglu_limit"}
    fixed = {"qkv_bias": True, "output_bias": True, "attention_sinks": True, "moe.linear_bias": True}
    defaults = Routed.defaults | {"num_key_value_heads": 8, "head_dim": 64, "num_experts_per_tok": 4}
    defaults |= {"sliding_window": 128, "swiglu_limit": 7.0, "rms_norm_eps": 1e-5}
    defaults |= {"max_position_embeddings": 131072, "rope_theta": 150000.0, "rope_parameters": _YARN}
    needs = Routed.needs | {"attention_bias": True, "swiglu_alpha": 1.702}
    aliases = {"num_experts": "num_local_experts"}
    layer_types = {"sliding": "sliding_attention", "attention": "full_attention"}
    renames, stacked_experts = {"mlp.gate.": "mlp.router."}, "alternating"

    def write_rope(self, model: Model) -> Config:
        # With no scaling, transformers would fill in the default YaRN, and vLLM applies YaRN whatever the type.
        none = RopeScaling(type="yarn", factor=1.0, original_positions=model.max_positions)
        return {"rope_scaling": scaling_config(none)} | super().write_rope(model)
