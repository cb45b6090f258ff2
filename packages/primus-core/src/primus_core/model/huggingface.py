"""A model description to and from Hugging Face's `config.json`."""

import json
import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from primus_core.errors import ConfigError
from primus_core.model.description import Model
from primus_core.model.families import FAMILIES, Config, Family, family_in, language_part, with_defaults
from primus_core.model.hub import fetch_json
from primus_core.model.layers_config import layers_needed, read_layers, write_balance, write_layers
from primus_core.model.rotary import frequencies
from primus_core.model.rotary_config import ROTARY_KEYS, check_rotary, read_rotary, write_rotary
from primus_core.settings.dotted import flatten, nest
from primus_core.settings.section import Conflict
from primus_core.settings.setting import Layer, Setting

IMPORTED = "config.json of "
"""How the origin of a setting begins when `model.from` brought it."""

_NEEDS = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "is_causal": True,
    "per_layer_config": {},
    "attention_dropout": 0.0,
}
# Where transformers gives null a meaning, it is the one that our default has, or false.
_NULLABLE = ("num_key_value_heads", "head_dim", "q_lora_rank", "n_group", "topk_group")
_SWITCHES = ("tie_word_embeddings", "norm_topk_prob", "use_qk_norm", "residual_in_fp32")
_HINTS = {
    "floor_scale": ", which is its attention_chunk_size",
    "attention_dropout": ". On Megatron, set megatron.attention_dropout to that or to 0. Else change it in a copy.",
    "router_jitter_noise": ". It affects only training, so you can set it to 0 in a copy of the model's folder.",
}
_PREDICTION_LAYERS = "num_nextn_predict_layers"
# They describe the files that the config came with.
_OF_THE_FILES = ("_name_or_path", "auto_map", "transformers_version", "dtype", "torch_dtype")


def imported_layer(named: Setting, source: object) -> Layer:
    """The settings that `model.from` brings. `check_config` judges the keys that bring none."""
    if not isinstance(source, str):
        raise named.error(f"expected a Hugging Face folder or id, got {source!r}")
    try:
        config = fetch_json(source, "config.json")
        fields = from_config(config)
    except ConfigError as error:
        raise named.error(str(error)) from error
    values = flatten({"model": fields, "data": {"tokenizer": source}})
    theirs = {f"model.{ours}": f"{key} (model.{ours})" for ours, key in _spellings(config).items()}
    where = f"{IMPORTED}{named.value}"
    return {
        key: replace(named, value=value, where=where, spelling=theirs.get(key, key))
        for key, value in values.items()
    }


def from_config(whole: Config) -> dict[str, Any]:
    family, config = family_in(whole), with_defaults(whole)
    if whole.get("quantization_config") or config.get("quantization_config"):
        raise ConfigError(
            "its quantization_config says that the weights are quantized, and training needs floats"
        )
    fields = {}
    for ours, theirs in family.names.items():
        if config.get(theirs) is not None:
            fields[ours] = config[theirs]
        elif theirs in _SWITCHES:
            fields[ours] = False
        elif theirs not in _NULLABLE:
            raise ConfigError(f"its config.json has no value for {theirs}")
    try:
        fields |= family.fixed | read_rotary(config, family) | read_layers(config, family)
    except TypeError as error:
        raise ConfigError(f"its config.json has a value of the wrong type: {error}") from error
    if not {"sliding", "chunked", "unrotated"} & set(fields.get("mixers", ())):
        fields.pop("window", None)
    return nest(fields)


def described(whole: Config) -> Model:
    try:
        return Model.model_validate(from_config(whole))
    except ValidationError as error:
        problem, names = error.errors()[0], _spellings(whole)
        place, cause = [str(part) for part in problem["loc"]], problem.get("ctx", {}).get("error")
        keys = [[*place, key] for key in cause.keys] if isinstance(cause, Conflict) else [place]
        named = ", ".join(dict.fromkeys(names.get(key, key) for key in map(".".join, keys)))
        raise ConfigError(f"its config.json: {named}: {cause or problem['msg']}") from error


def check_config(whole: Config, answered: Collection[str] = ()) -> None:
    """Refuse, by name, each key that changes transformers' result in a way that Primus does not follow."""
    family, config = family_in(whole), with_defaults(whole)
    check_rotary(config, family)
    needs = _NEEDS | family.needs | layers_needed(config, family, described(whole))
    for name, value in needs.items():
        # A switch may be written as a number, and null switches it off.
        given = bool(config[name]) if isinstance(value, bool) and name in config else config.get(name)
        if given is not None and given != value and name not in answered:
            raise _unsupported(name, config[name], value)
    if family.model_type == "mamba2" and (limit := config.get("time_step_limit")):
        # transformers 5 writes infinity as an object, and transformers 4 as a bare word.
        low, high = (float(each["__float__"] if isinstance(each, dict) else each) for each in limit)
        if low > 0 or high < math.inf:
            raise _unsupported("time_step_limit", limit, [0.0, math.inf])


def to_config(model: Model) -> Config:
    """The config of the first family that, read back, describes the same network."""
    values = flatten(model.model_dump(mode="json"))
    nearest: list[str] = []
    for family in FAMILIES:
        if not values.keys() >= family.names.keys():
            continue
        config: Config = {"architectures": [family.architecture], "model_type": family.model_type}
        config |= _written(model, family) | write_balance(model, family)
        if family.model_type == "deepseek_v3":
            config[_PREDICTION_LAYERS] = 0
        try:
            check_config(config)
            lacks = differences(model, described(config))
        except ConfigError:
            continue  # this family cannot express the model at all
        if not lacks:
            return config
        nearest = min(nearest or lacks, lacks, key=len)
    raise ConfigError(f"no transformers model matches this one. The nearest differs in: {', '.join(nearest)}")


def updated_config(whole: Config, model: Model) -> Config:
    """All that the config of a model's source said, with the keys that describe the network written anew."""
    family = family_in(whole)
    outdated = {*ROTARY_KEYS, *family.aliases, *_OF_THE_FILES}
    kept = {key: value for key, value in language_part(whole).items() if key not in outdated}
    text = kept | _written(model, family)
    text |= {key: value for key, value in layers_needed(text, family, model).items() if key in kept}
    if _PREDICTION_LAYERS in kept and kept["num_hidden_layers"] != model.num_layers:
        text[_PREDICTION_LAYERS] = 0
    if language_part(whole) is whole:
        return text | {"architectures": [family.architecture]}
    around = {key: value for key, value in whole.items() if key not in _OF_THE_FILES}
    around |= {key: text[key] for key in ("vocab_size",) if key in around}
    return around | {"text_config": text, "tie_word_embeddings": model.tie_embeddings}


def differences(model: Model, other: Model) -> list[str]:
    """The fields in which the two give other logits."""
    ours, theirs = _network(model), _network(other)
    return [key for key in ours if ours[key] != theirs.get(key)]


def _spellings(whole: Config) -> dict[str, str]:
    """The key of the config that each of our fields comes from."""
    rope = "rope_scaling" if language_part(whole).get("rope_scaling") else "rope_parameters"
    return {"mixers": "layer_types", "rope_fraction": f"partial_rotary_factor or {rope}"} | family_in(
        whole
    ).names


def _written(model: Model, family: Family) -> Config:
    values = flatten(model.model_dump(mode="json"))
    config = {theirs: values[ours] for ours, theirs in family.names.items()}
    if "window" in family.names and not model.window:
        del config[family.names["window"]]
    return (
        {"hidden_act": "silu"}
        | config
        | family.needs
        | write_rotary(model, family)
        | write_layers(model, family)
    )


def _network(model: Model) -> dict[str, Any]:
    network = flatten(model.architecture()) | {
        "mixers": list(map(model.mixer, range(model.num_layers))),
        "norm_eps": model.norm_eps,
    }
    if len(model.expert_layers) == model.num_layers:
        del network["ffn_hidden_size"]
    if set(model.mixers) == {"mamba"}:
        return {
            key: value
            for key, value in network.items()
            if key not in ("num_heads", "num_kv_heads", "head_dim")
        }
    return network | {
        "rope_theta": model.rope_theta,
        "rope_scaling": (frequencies(model), model.attention_scale),
    }


def _unsupported(name: str, given: Any, value: Any) -> ConfigError:
    problem = (
        f"its config.json sets {name} to {json.dumps(given)}, and Primus supports only {json.dumps(value)}"
    )
    return ConfigError(problem + _HINTS.get(name, ""))
