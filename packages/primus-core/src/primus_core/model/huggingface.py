"""A model description to and from Hugging Face's `config.json`."""

from dataclasses import replace
from typing import Any

from primus_core.config.keys import flatten, nest
from primus_core.config.settings import Layer, Setting
from primus_core.errors import ConfigError
from primus_core.model.description import Model
from primus_core.model.families import FAMILIES, Family
from primus_core.model.hub import fetch_json

type Config = dict[str, Any]

_NEEDS = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "use_sliding_window": False}
_ORIGINAL = {"factor": "factor", "original_positions": "original_max_position_embeddings"}
_SCALING_NAMES = {
    "linear": {"factor": "factor"},
    "llama3": _ORIGINAL | {"low_freq_factor": "low_freq_factor", "high_freq_factor": "high_freq_factor"},
    "yarn": _ORIGINAL
    | {"low_freq_factor": "beta_slow", "high_freq_factor": "beta_fast", "truncate": "truncate"},
}


def imported_layer(named: Setting, source: object) -> Layer:
    """The settings that `model.from` brings."""
    if not isinstance(source, str):
        raise named.error(f"expected a Hugging Face folder or id, got {source!r}")
    try:
        fields = from_config(fetch_json(source, "config.json"))
    except ConfigError as error:
        raise named.error(str(error)) from error
    values = flatten({"model": fields, "data": {"tokenizer": source}})
    where = f"config.json of {named.value}"
    return {key: replace(named, value=value, where=where, spelling=key) for key, value in values.items()}


def family_in(config: Config) -> Family:
    """Of a model that also reads images, only the language model is used."""
    named = config.get("text_config", config).get("model_type")
    family = next((each for each in FAMILIES if each.model_type == named), None)
    if family is None:
        known = ", ".join(each.model_type for each in FAMILIES)
        raise ConfigError(f"its model type is {named!r}, and Primus reads {known}")
    return family


def from_config(whole: Config) -> dict[str, Any]:
    family = family_in(whole)
    config = {"rms_norm_eps": 1e-6} | family.defaults | whole | whole.get("text_config", {})
    if "num_local_experts" in config:
        config.setdefault("num_experts", config["num_local_experts"])
    if config.get("quantization_config"):
        raise ConfigError("its weights are quantized, and training needs them in bf16 or fp32")
    for name, value in (_NEEDS | family.needs).items():
        # Older Llama 4 configs write a switch as a number.
        if config.get(name) is not None and config[name] != value and not (value is True and config[name]):
            raise ConfigError(
                f"its config.json sets {name} to {config[name]}, and Primus supports only {value}"
            )
    fields = {ours: config[theirs] for ours, theirs in family.names.items() if config.get(theirs) is not None}
    try:
        return nest(fields | family.fixed | _read_rotary(config, family) | _read_layers(config, family))
    except (KeyError, TypeError) as error:
        raise ConfigError(
            f"its config.json lacks a value, or has one that Primus cannot read: {error}"
        ) from error


def to_config(model: Model) -> Config:
    """The config of the first family that, read back, describes the same network."""
    values = flatten(model.model_dump(mode="json"))
    nearest: list[str] = []
    for family in FAMILIES:
        if not values.keys() >= family.names.keys():
            continue
        config = {
            "architectures": [family.architecture],
            "model_type": family.model_type,
            "hidden_act": "silu",
        }
        config |= {theirs: values[ours] for ours, theirs in family.names.items()}
        config |= _write_rotary(model) | _write_layers(model, family)
        try:
            ours, theirs = _network(model), _network(Model.model_validate(from_config(config)))
        except (ConfigError, ValueError):
            continue  # this family cannot express the model at all
        lacks = [key for key in ours if ours[key] != theirs.get(key)]
        if not lacks:
            return config
        nearest = min(nearest or lacks, lacks, key=len)
    raise ConfigError(f"no transformers model matches this one. The nearest differs in: {', '.join(nearest)}")


def _network(model: Model) -> dict[str, Any]:
    """What decides the logits."""
    layers = range(model.num_layers)
    network = flatten(model.architecture()) | {
        "mixers": list(map(model.mixer, layers)),
        "norm_eps": model.norm_eps,
    }
    if all(map(model.has_experts, layers)):
        del network["ffn_hidden_size"]
    if set(model.mixers) == {"mamba"}:
        return {
            key: value
            for key, value in network.items()
            if key not in ("num_heads", "num_kv_heads", "head_dim")
        }
    return network | {
        "rope_theta": model.rope_theta,
        "rope_scaling": (_write_rotary(model), model.attention_scale),
    }


def _read_rotary(config: Config, family: Family) -> dict[str, Any]:
    # transformers 5 moved everything into `rope_parameters`; older files keep some of it at the top.
    rope = config | (config.get("rope_parameters") or config.get("rope_scaling") or {})
    fields: dict[str, Any] = {"rope_theta": rope.get("rope_theta", 10000.0)}
    if "delta_net" in family.layer_types:
        fields["rope_fraction"] = rope.get("partial_rotary_factor", 0.25)
        fields["rope_sections"] = rope.get("mrope_section", [11, 11, 10])
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        return fields
    if kind not in _SCALING_NAMES or rope.get("attention_factor"):
        raise ConfigError(f"its rotary scaling ({kind}) is not one that Primus supports")
    scaling = {ours: rope[theirs] for ours, theirs in _SCALING_NAMES[kind].items() if theirs in rope}
    # DeepSeek sharpens whole heads by `mscale_all_dim`, and rotated parts by the ratio of the two.
    latent = "kv_lora_rank" in family.names.values()
    if kind == "yarn" and (latent or rope.get("mscale_all_dim")):
        if not (latent and rope.get("mscale") and rope["mscale"] == rope.get("mscale_all_dim")):
            raise ConfigError(
                "its yarn scaling treats the parts of a head differently, which is not supported"
            )
        scaling["mscale"] = rope["mscale"]
    return fields | {"rope_scaling": {"type": kind, **scaling}}


def _write_rotary(model: Model) -> Config:
    """In the older form, which both transformers 4 and 5 read."""
    rope: Config = {}
    if scaling := model.rope_scaling:
        rope = {theirs: getattr(scaling, ours) for ours, theirs in _SCALING_NAMES[scaling.type].items()}
        if scaling.type == "yarn" and model.latent_attention:
            rope |= {"mscale": scaling.mscale, "mscale_all_dim": scaling.mscale}
    if model.rope_sections:
        rope |= {"mrope_section": list(model.rope_sections), "mrope_interleaved": True}
    config: Config = {"rope_theta": model.rope_theta}
    if rope:
        config["rope_scaling"] = {"rope_type": scaling.type if scaling else "default", **rope}
    return config | ({"partial_rotary_factor": model.rope_fraction} if model.delta_net else {})


def _read_layers(config: Config, family: Family) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if family.model_type.startswith("deepseek"):
        fields["moe.shared_ffn_hidden_size"] = config["n_shared_experts"] * config["moe_intermediate_size"]
        if config.get("topk_method") == "greedy":
            fields |= {"moe.groups": 1, "moe.top_groups": 1}
    if family.model_type == "llama4_text":
        if config.get("floor_scale", 8192) != config["attention_chunk_size"]:
            raise ConfigError("its floor_scale differs from its attention_chunk_size, which is not supported")
        rotated = config.get("no_rope_layers") or [1, 1, 1, 0]
        return {"mixers": _period(["chunked" if each else "unrotated" for each in rotated])}
    if family.layer_types:
        ours = {theirs: name for name, theirs in family.layer_types.items()}
        fields["mixers"] = _period([ours[each] for each in config["layer_types"]])
    return fields


def _write_layers(model: Model, family: Family) -> Config:
    mixers = [model.mixer(layer) for layer in range(model.num_layers)]
    config: Config = (
        {"layer_types": [family.layer_types.get(each) for each in mixers]} if family.layer_types else {}
    )
    if family.model_type.startswith("deepseek") and model.moe:
        config["n_shared_experts"] = model.moe.shared_ffn_hidden_size // model.moe.ffn_hidden_size
        if family.model_type == "deepseek_v2":
            config["topk_method"] = "group_limited_greedy" if model.moe.groups > 1 else "greedy"
    if family.model_type == "llama4_text":
        config |= {"no_rope_layers": [int(each == "chunked") for each in mixers], "floor_scale": model.window}
    if family.model_type == "mamba2" and model.mamba:
        config["num_heads"] = model.mamba.expand * model.hidden_size // model.mamba.head_dim
    return config


def _period(items: list[str]) -> list[str]:
    """The shortest pattern that repeats to give `items`."""
    sizes = range(1, len(items) + 1)
    return next((items[:size] for size in sizes if items[size:] == items[:-size]), items)
