"""The rotary settings of Hugging Face's `config.json`, which has had several spellings for them."""

import math
from typing import Any

from primus_core.errors import ConfigError
from primus_core.model.description import Model
from primus_core.model.families import Config, Family
from primus_core.model.parts import RopeScaling

ROTARY_KEYS = (
    "rope_theta",
    "rope_scaling",
    "rope_parameters",
    "partial_rotary_factor",
    "original_max_position_embeddings",
)
_LENGTH = "original_max_position_embeddings"
_STRETCH = {"factor": "factor", "original_positions": _LENGTH}
_SCALING_NAMES = {
    "linear": {"factor": "factor"},
    "llama3": _STRETCH | {"low_freq_factor": "low_freq_factor", "high_freq_factor": "high_freq_factor"},
    "yarn": _STRETCH
    | {"low_freq_factor": "beta_slow", "high_freq_factor": "beta_fast", "truncate": "truncate"},
}


def read_rotary(config: Config, family: Family) -> dict[str, Any]:
    if "rope_theta" not in family.defaults:
        return {}
    key, rope = _parameters(config, family)
    fields: dict[str, Any] = {"rope_theta": rope["rope_theta"]}
    if "delta_net" in family.layer_types:
        fields["rope_fraction"] = rope.get("partial_rotary_factor", 1.0)
        fields["rope_sections"] = _sections(rope, config)
    kind = rope["rope_type"]
    if kind == "default":
        return fields
    if kind not in _SCALING_NAMES:
        raise ConfigError(f"the rope_type in its {key} is {kind}, and Primus has {', '.join(_SCALING_NAMES)}")
    if missing := [name for name in _SCALING_NAMES[kind].values() if rope.get(name) is None]:
        raise ConfigError(f"its {key} lacks {missing[0]}")
    scaling = {ours: rope[theirs] for ours, theirs in _SCALING_NAMES[kind].items()}
    if kind == "yarn" and _is_latent(family):
        if rope["factor"] > 1 and not (rope.get("mscale") and rope["mscale"] == rope.get("mscale_all_dim")):
            raise ConfigError(f"its {key} needs an mscale and an mscale_all_dim that are equal")
        scaling["mscale"] = rope.get("mscale") or 1.0
    return fields if rope["factor"] == 1 else fields | {"rope_scaling": {"type": kind, **scaling}}


def check_rotary(config: Config, family: Family) -> None:
    """Refuse the settings that change transformers' result and that `read_rotary` has no field for."""
    if "rope_theta" not in family.defaults:
        return
    key, rope = _parameters(config, family)
    latent, yarn = _is_latent(family), rope["rope_type"] == "yarn"
    others = {name: isinstance(value, dict) for name, value in rope.items()}  # one set for each type of layer
    others["partial_rotary_factor"] = (
        "delta_net" not in family.layer_types and rope.get("partial_rotary_factor", 1) != 1
    )
    # DeepSeek sharpens whole heads by `mscale_all_dim`, and the others sharpen the rotated part.
    others["mscale_all_dim"] = (
        bool(rope.get("mscale_all_dim")) and rope["rope_type"] != "default" and latent != yarn
    )
    if yarn and rope.get("attention_factor") is not None:
        usual = 1.0 if latent else 1 + 0.1 * math.log(max(rope["factor"], 1))
        others["attention_factor"] = not math.isclose(rope["attention_factor"], usual, rel_tol=1e-6)
    if name := next((name for name, found in others.items() if found), None):
        raise ConfigError(
            f"its {key} has {name} {rope[name]}, which Primus does not support with rope_type {rope['rope_type']}"
        )


def write_rotary(model: Model, family: Family) -> Config:
    """In the older form, which both transformers 4 and 5 read, unless only transformers 5 has the family."""
    if "rope_theta" not in family.defaults:
        return {}
    scaling = model.rope_scaling
    if not scaling and "rope_parameters" in family.defaults:
        # transformers would fill in gpt-oss's own YaRN, and vLLM applies YaRN whatever the type says.
        scaling = RopeScaling(type="yarn", factor=1.0, original_positions=model.max_positions)
    rope: Config = {}
    if scaling:
        rope = {theirs: getattr(scaling, ours) for ours, theirs in _SCALING_NAMES[scaling.type].items()}
        rope = {"rope_type": scaling.type} | rope
        if scaling.type == "yarn" and model.latent_attention:
            rope |= {"mscale": scaling.mscale, "mscale_all_dim": scaling.mscale}
    if "delta_net" not in family.layer_types:
        return {"rope_theta": model.rope_theta} | ({"rope_scaling": rope} if rope else {})
    rope = {"rope_type": "default", "rope_theta": model.rope_theta, **rope}
    if model.rope_sections:
        rope |= {"mrope_section": list(model.rope_sections), "mrope_interleaved": True}
    fraction = {"partial_rotary_factor": model.rope_fraction}
    return {"rope_parameters": rope | fraction} | fraction


def _parameters(config: Config, family: Family) -> tuple[str, Config]:
    """The key that holds the settings, and those settings with transformers' defaults."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given = config.get(key) or family.defaults.get("rope_parameters", {})
    if not isinstance(given, dict):
        raise ConfigError(f"its {key} should be a JSON object")
    rope = {name: config[name] for name in ("partial_rotary_factor",) if config.get(name) is not None}
    rope |= {"rope_theta": config["rope_theta"], _LENGTH: config["max_position_embeddings"]} | given
    rope.setdefault("rope_type", rope.get("type", "default"))
    if _LENGTH in config:
        rope[_LENGTH] = config[_LENGTH]
    if rope["rope_type"] == "yarn":
        rope["beta_fast"], rope["beta_slow"] = rope.get("beta_fast") or 32, rope.get("beta_slow") or 1
        rope["truncate"] = bool(rope.get("truncate", True))
        if "factor" in rope and rope["factor"] is None and rope[_LENGTH]:
            rope["factor"] = config["max_position_embeddings"] / rope[_LENGTH]
    return key, rope


def _sections(rope: Config, config: Config) -> list[int]:
    """The axes take turns for as long as the frequencies last, and the first axis has the rest."""
    pairs = int((config["head_dim"] or 0) * rope.get("partial_rotary_factor", 1.0)) // 2
    given: list[int] = rope.get("mrope_section", [11, 11, 10])
    if sum(given) == pairs or len(given) != 3:
        return given
    others = [len(range(axis, min(3 * given[axis], pairs), 3)) for axis in (1, 2)]
    return [pairs - sum(others), *others]


def _is_latent(family: Family) -> bool:
    return "kv_lora_rank" in family.names.values()
