"""Qwen3-VL's language model, dense and with experts: Qwen3 with three position axes."""

from primus_core.model.description import Model
from primus_core.model.families import qwen3
from primus_core.model.family import Family, Routed
from primus_core.model.rotary_config import Config, interleaved_sections


class _ThreeAxes(Family):
    needs_tower, fixed = True, qwen3.Qwen3.fixed

    def read_rope(self, config: Config) -> Config:
        rope, width = (
            self.rope(config),
            config["head_dim"] or config["hidden_size"] // config["num_attention_heads"],
        )
        sections = interleaved_sections(rope.get("mrope_section", [24, 20, 20]), width // 2)
        return rope.fields() | {"rope_sections": sections}

    def write_rope(self, model: Model) -> Config:
        older = super().write_rope(model)
        sections = {"mrope_section": list(model.rope_sections or ()), "mrope_interleaved": True}
        return older | {"rope_scaling": {"rope_type": "default", **older.get("rope_scaling", {}), **sections}}


_DEFAULTS = {"rope_theta": 500000.0, "max_position_embeddings": 128000}


class Qwen3VL(_ThreeAxes):
    model_type, architecture = "qwen3_vl_text", "Qwen3VLForConditionalGeneration"
    defaults = qwen3.Qwen3.defaults | _DEFAULTS


class Qwen3VLMoe(_ThreeAxes, Routed):
    model_type, architecture = "qwen3_vl_moe_text", "Qwen3VLMoeForConditionalGeneration"
    names = {key: name for key, name in qwen3.Qwen3Moe.names.items() if key != "moe.normalize"}
    defaults = qwen3.Qwen3Moe.defaults | _DEFAULTS | {"num_key_value_heads": 16, "num_experts_per_tok": 4}
    defaults |= {"head_dim": None}
    needs, aliases = qwen3.Qwen3Moe.needs, qwen3.Qwen3Moe.aliases
    stacked_experts, stacks_either_way = "untransposed", True
