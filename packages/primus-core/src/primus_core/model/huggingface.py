"""A model description to and from Hugging Face's `config.json`."""

from dataclasses import replace
from typing import Any

from primus_core.config.keys import flatten
from primus_core.config.settings import Layer, Setting
from primus_core.errors import ConfigError
from primus_core.model.description import Model
from primus_core.model.hub import fetch_json

_NAMES = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "vocab_size": "vocab_size",
    "max_positions": "max_position_embeddings",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
    "init_std": "initializer_range",
}
_SCALING_NAMES = {
    "factor": "factor",
    "original_positions": "original_max_position_embeddings",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
}
# Model type: its class, and what its code fixes without saying so in the config.
_FAMILIES: dict[str, tuple[str, dict[str, bool]]] = {
    "llama": ("LlamaForCausalLM", {"qkv_bias": False, "qk_norm": False}),
    "qwen2": ("Qwen2ForCausalLM", {"qkv_bias": True, "qk_norm": False}),
    "qwen3": ("Qwen3ForCausalLM", {"qkv_bias": False, "qk_norm": True}),
}
_UNSUPPORTED = ("attention_bias", "mlp_bias", "use_sliding_window", "quantization_config")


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


def from_config(config: dict[str, Any]) -> dict[str, Any]:
    family = config.get("model_type")
    if family not in _FAMILIES:
        raise ConfigError(f"its model type is {family!r}, and Primus reads {', '.join(_FAMILIES)}")
    for name in _UNSUPPORTED:
        if config.get(name):
            raise ConfigError(f"its config.json sets {name}, which Primus does not support")
    if config.get("hidden_act", "silu") != "silu":
        raise ConfigError(f"its activation is {config['hidden_act']}, and Primus supports silu")
    fields = {"norm_eps": 1e-6} | {
        ours: config[theirs] for ours, theirs in _NAMES.items() if config.get(theirs) is not None
    }
    return fields | _FAMILIES[family][1] | _read_rotary(config)


def to_config(model: Model) -> dict[str, Any]:
    for family, (architecture, fixed) in _FAMILIES.items():
        if all(getattr(model, name) == value for name, value in fixed.items()):
            shape = {theirs: getattr(model, ours) for ours, theirs in _NAMES.items()}
            head = {"architectures": [architecture], "model_type": family, "hidden_act": "silu"}
            return head | shape | _write_rotary(model)
    raise ConfigError(
        "transformers has no model with both qkv_bias and qk_norm, so this one cannot be exported"
    )


def _read_rotary(config: dict[str, Any]) -> dict[str, Any]:
    # transformers 5 moved the base into `rope_parameters`; older files keep it at the top.
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    fields: dict[str, Any] = {"rope_theta": rope.get("rope_theta") or config.get("rope_theta", 10000.0)}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind != "default":
        scaling = {ours: rope[theirs] for ours, theirs in _SCALING_NAMES.items() if theirs in rope}
        fields["rope_scaling"] = {"type": kind, **scaling}
    return fields


def _write_rotary(model: Model) -> dict[str, Any]:
    """In the older form, which both transformers 4 and 5 read."""
    scaling = model.rope_scaling
    if scaling is None:
        return {"rope_theta": model.rope_theta}
    names = _SCALING_NAMES if scaling.type == "llama3" else {"factor": "factor"}
    values = {theirs: getattr(scaling, ours) for ours, theirs in names.items()}
    return {"rope_theta": model.rope_theta, "rope_scaling": {"rope_type": scaling.type, **values}}
