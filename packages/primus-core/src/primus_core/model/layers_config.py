"""What `config.json` says of each layer's mixer and experts, where that is more than another name for a key."""

from typing import Any

from primus_core.errors import ConfigError
from primus_core.model.description import Model
from primus_core.model.families import Config, Family

_GROUPED = "group_limited_greedy"


def read_layers(config: Config, family: Family) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if family.model_type.startswith("deepseek"):
        shared = config["n_shared_experts"] or 0
        fields["moe.shared_ffn_hidden_size"] = shared * config["moe_intermediate_size"]
        if config.get("topk_method") == "greedy":
            fields |= {"moe.groups": 1, "moe.top_groups": 1}
        if config.get("aux_loss_alpha") is not None:
            fields["moe.balance_loss"] = config["aux_loss_alpha"]
    if "router_aux_loss_coef" in family.defaults:
        layers = config["num_hidden_layers"] // (config.get(family.names.get("moe.every", "")) or 1)
        # transformers averages over the layers a loss that is `top_k` for an even load. Ours is summed, and 1.
        coefficient = (config["router_aux_loss_coef"] or 0) * config["num_experts_per_tok"]
        fields["moe.balance_loss"] = _rounded(coefficient / max(layers, 1))
    if family.layer_types:
        fields["mixers"] = _period(_mixers(config, family))
    return fields


def layers_needed(config: Config, family: Family, model: Model) -> Config:
    """For the keys that must agree with others, the only values that describe `model`."""
    needed: Config = {"layer_types": _layer_types(model, family)} if family.model_type != "mamba2" else {}
    if family.model_type == "deepseek_v2" and config["topk_method"] != "greedy":
        needed["topk_method"] = _GROUPED
    if model.latent_attention:
        needed["head_dim"] = model.latent_attention.rope_dim
    if family.model_type == "llama4_text":
        needed |= {"floor_scale": model.window, "moe_layers": model.expert_layers}
    return needed


def write_layers(model: Model, family: Family) -> Config:
    config: Config = {"layer_types": _layer_types(model, family)} if family.layer_types else {}
    if family.model_type.startswith("deepseek") and (moe := model.moe):
        config["n_shared_experts"] = moe.shared_ffn_hidden_size // moe.ffn_hidden_size
        if family.model_type == "deepseek_v2":
            config["topk_method"] = _GROUPED if moe.groups > 1 else "greedy"
    if family.model_type == "llama4_text":
        rotated = [int(model.mixer(layer) == "chunked") for layer in range(model.num_layers)]
        config |= {"no_rope_layers": rotated, "floor_scale": model.window, "moe_layers": model.expert_layers}
    if "full_attention_interval" in family.defaults and "full_attention" in config["layer_types"]:
        # llama.cpp reads this, and not the list.
        config["full_attention_interval"] = config["layer_types"].index("full_attention") + 1
    if family.model_type == "mamba2" and model.mamba:
        config["num_heads"] = model.mamba.expand * model.hidden_size // model.mamba.head_dim
        config["pad_vocab_size_multiple"] = 1  # llama.cpp would expect rows up to a multiple of 16
    return config


def write_balance(model: Model, family: Family) -> Config:
    if not model.moe:
        return {}
    if "router_aux_loss_coef" not in family.defaults:
        return {"aux_loss_alpha": model.moe.balance_loss}
    return {
        "router_aux_loss_coef": _rounded(model.moe.balance_loss * len(model.expert_layers) / model.moe.top_k)
    }


def _mixers(config: Config, family: Family) -> list[str]:
    layers = config["num_hidden_layers"]
    if family.model_type == "llama4_text" and config.get("no_rope_layers"):
        return ["chunked" if each else "unrotated" for each in config["no_rope_layers"][:layers]]
    ours = {theirs: name for name, theirs in family.layer_types.items()}
    if family.model_type != "llama4_text" and config.get("layer_types"):
        if unknown := [each for each in config["layer_types"] if each not in ours]:
            raise ConfigError(f"its layer_types has {unknown[0]}, and Primus reads {' and '.join(ours)}")
        return [ours[each] for each in config["layer_types"]]
    key = "no_rope_layer_interval" if family.model_type == "llama4_text" else "full_attention_interval"
    interval = config[key] if key in family.defaults else 2
    if not (isinstance(interval, int) and interval > 0):
        raise ConfigError(f"its {key} should be a whole number above 0")
    usual, full = family.layer_types
    return [usual if (layer + 1) % interval else full for layer in range(layers)]


def _layer_types(model: Model, family: Family) -> list[str | None]:
    names = family.layer_types or {"attention": "full_attention"}
    return [names.get(model.mixer(layer)) for layer in range(model.num_layers)]


def _period(items: list[str]) -> list[str]:
    """The shortest pattern that repeats to give `items`."""
    sizes = range(1, len(items) + 1)
    return next((items[:size] for size in sizes if items[size:] == items[:-size]), items)


def _rounded(value: float) -> float:
    return float(f"{value:.12g}")
