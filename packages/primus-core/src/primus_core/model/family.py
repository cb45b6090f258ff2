"""What a file in `families/` builds on. A family says how it differs from Llama, as data where it can."""

import json
from typing import Any, Literal

from primus_core.errors import ConfigError
from primus_core.model.description import Model
from primus_core.model.rotary_config import Config, Rope, scaling_config
from primus_core.settings.dotted import flatten


class Family:
    """A type of transformers model: its `config.json` to our keys under `model` and back, and its tensors' names."""

    model_type: str
    architecture: str
    names = {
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
    """What the config calls our keys."""
    fixed: Config = {}
    """Our keys whose values its code fixes."""
    defaults: Config = {
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "initializer_range": 0.02,
        "rope_theta": 10000.0,
    }
    """What transformers takes for a key that a config leaves out."""
    nulls: Config = {"num_key_value_heads": None, "head_dim": None, "tie_word_embeddings": False}
    """The keys of `names` that may be null, and what that means. None is our default."""
    needs: Config = {"hidden_act": "silu"}
    """Config keys of which we follow only one value. An export spells them out for vLLM and llama.cpp."""
    aliases: dict[str, str] = {}
    """Other spellings that transformers reads, each with the key that it stands for."""
    layer_types = {"attention": "full_attention"}
    """The config's names for our mixers."""
    renames: dict[str, str] = {}
    """From parts of our tensors' names to those in its files, applied in order."""
    stacked_experts: Literal["halves", "alternating"] | None = None
    """Its files hold all experts in one [expert, in, out] tensor, with gate and up laid out in this way."""
    peft_swaps_stacks = False
    """Its modules do not say that the stacks are transposed, so PEFT takes their inputs for outputs."""
    tokenizer: str | None = None
    """Whose tokenizer class transformers 5 uses for it, whichever one the files name."""

    def read(self, config: Config) -> Config:
        """Our dotted keys, from a config that has its defaults."""
        fields = {}
        for ours, theirs in self.names.items():
            if (value := config.get(theirs)) is None and theirs not in self.nulls:
                raise ConfigError(f"its config.json has no value for {theirs}")
            fields[ours] = self.nulls[theirs] if value is None else value
        fields = {key: value for key, value in fields.items() if value is not None}
        return fields | self.fixed | self.read_rope(config)

    def write(self, model: Model) -> Config:
        """The keys that describe the network."""
        values = flatten(model.model_dump(mode="json"))
        config = {
            theirs: values[ours] for ours, theirs in self.names.items() if ours != "window" or model.window
        }
        return self.needs | config | self.write_rope(model)

    def write_training(self, model: Model) -> Config:
        """The keys that an export adds when it has no source whose values it keeps."""
        return {}

    def needed(self, config: Config, model: Model) -> Config:
        """For the keys that must agree with others, the only values that describe `model`."""
        return {"layer_types": self.layer_names(model)}

    def check(self, config: Config) -> None:
        """Refuse what changes transformers' result, and is not covered by `needs` or `needed`."""
        rope = self.rope(config)
        rope.require(self.needed_rope(rope))

    def layer_names(self, model: Model) -> list[str | None]:
        return [self.layer_types.get(model.mixer(layer)) for layer in range(model.num_layers)]

    def rope(self, config: Config) -> Rope:
        return Rope(config, self.defaults.get("rope_parameters", {}))

    def read_rope(self, config: Config) -> Config:
        return self.rope(config).fields()

    def needed_rope(self, rope: Rope) -> Config:
        yarn = {"mscale_all_dim": 0, "attention_factor": rope.attention_factor} if rope.type == "yarn" else {}
        return {"partial_rotary_factor": 1} | yarn

    def write_rope(self, model: Model) -> Config:
        """In the older form, which both transformers 4 and 5 read."""
        scaling = {"rope_scaling": scaling_config(model.rope_scaling)} if model.rope_scaling else {}
        return {"rope_theta": model.rope_theta} | scaling

    def stored_name(self, name: str) -> str:
        for ours, theirs in self.renames.items():
            name = name.replace(ours, theirs)
        return name

    def loaded_name(self, name: str, multimodal: bool) -> str:
        """Inside a model that transformers has loaded, which PEFT goes by."""
        name = self.stored_name(name)
        return name.replace("model.", "model.language_model.", 1) if multimodal else name


class Hybrid(Family):
    """Has two `layer_types`. Unless the config lists them, the last of every so many layers is of the second."""

    interval = "full_attention_interval"

    def read(self, config: Config) -> Config:
        fields, mixers = super().read(config), self.mixers(config)
        if not {"sliding", "chunked", "unrotated"} & set(mixers):
            fields.pop("window", None)
        period = next((n for n in range(1, len(mixers)) if mixers[n:] == mixers[:-n]), len(mixers))
        return fields | {"mixers": mixers[:period]}

    def write(self, model: Model) -> Config:
        return super().write(model) | {"layer_types": self.layer_names(model)}

    def mixers(self, config: Config) -> list[str]:
        ours, listed = {theirs: name for name, theirs in self.layer_types.items()}, config.get("layer_types")
        if unknown := [each for each in listed or () if each not in ours]:
            raise ConfigError(f"its layer_types has {unknown[0]}, and Primus reads {' and '.join(ours)}")
        if listed:
            return [ours[each] for each in listed]
        every = config[self.interval] if self.interval in self.defaults else 2
        if not (isinstance(every, int) and every > 0):
            raise ConfigError(f"its {self.interval} should be a whole number above 0")
        usual, full = self.layer_types
        return [usual if (layer + 1) % every else full for layer in range(config["num_hidden_layers"])]


class Routed(Family):
    """Has experts, and transformers' balance loss: the mean over the layers of one that is `top_k` for an even load.

    Ours is the sum of one that is 1.
    """

    names = Family.names | {"moe.experts": "num_local_experts", "moe.top_k": "num_experts_per_tok"}
    names |= {"moe.ffn_hidden_size": "intermediate_size"}
    defaults = Family.defaults | {"router_aux_loss_coef": 0.001, "num_experts_per_tok": 8}

    def read(self, config: Config) -> Config:
        fields = super().read(config)
        layers = max(fields["num_layers"] // (fields.get("moe.every") or 1), 1)
        weight = (config["router_aux_loss_coef"] or 0) * fields["moe.top_k"] / layers
        return fields | {"moe.balance_loss": float(f"{weight:.12g}")}

    def write_training(self, model: Model) -> Config:
        assert model.moe
        weight = model.moe.balance_loss * len(model.expert_layers) / model.moe.top_k
        return {"router_aux_loss_coef": float(f"{weight:.12g}")}


def unsupported(name: str, given: Any, value: Any, hint: str = "") -> ConfigError:
    given, value = json.dumps(given), json.dumps(value)
    return ConfigError(f"its config.json sets {name} to {given}, and Primus supports only {value}{hint}")
