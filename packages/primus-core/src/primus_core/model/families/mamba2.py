"""Mamba2."""

import math

from primus_core.model.description import Model
from primus_core.model.family import Family, NoRope, unsupported
from primus_core.model.rotary_config import Config

_SHARED = ("num_layers", "hidden_size", "vocab_size", "tie_embeddings", "init_std")
_LARGEST_FP32 = 3.4e38


class Mamba2(NoRope):
    model_type, architecture = "mamba2", "Mamba2ForCausalLM"
    names = {name: Family.names[name] for name in _SHARED} | {"norm_eps": "layer_norm_epsilon"}
    names |= {f"mamba.{name}": name for name in ("expand", "head_dim", "residual_in_fp32")}
    names |= {"mamba.state_dim": "state_size", "mamba.groups": "n_groups", "mamba.conv_width": "conv_kernel"}
    fixed = {"mixers": ["mamba"], "ffn_hidden_size": 0, "num_heads": 1}
    defaults = {"initializer_range": 0.1, "layer_norm_epsilon": 1e-5, "residual_in_fp32": True}
    defaults |= {"expand": 2, "head_dim": 64, "state_size": 128, "n_groups": 8, "conv_kernel": 4}
    nulls = Family.nulls | {"residual_in_fp32": False}
    needs = Family.needs | {"use_bias": False, "use_conv_bias": True}
    renames = {"model.norm": "model.norm_f", "model.": "backbone."}
    renames |= {"embed_tokens": "embeddings", "input_layernorm": "norm"}

    def write(self, model: Model) -> Config:
        assert model.mamba
        heads = model.mamba.head_count(model.hidden_size)
        # llama.cpp would expect the embedding's rows up to a multiple of 16.
        return super().write(model) | {"num_heads": heads, "pad_vocab_size_multiple": 1}

    def needed(self, config: Config, model: Model) -> Config:
        return {}

    def check(self, config: Config) -> None:
        check_time_steps(config)


def check_time_steps(config: Config) -> None:
    if limit := config.get("time_step_limit"):
        # transformers 5 writes infinity as an object, and transformers 4 as a bare word.
        low, high = (float(each["__float__"] if isinstance(each, dict) else each) for each in limit)
        if low > 0 or high < _LARGEST_FP32:
            raise unsupported("time_step_limit", limit, [0.0, math.inf])
