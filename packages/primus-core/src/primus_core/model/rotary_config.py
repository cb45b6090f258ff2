"""The rotary settings of Hugging Face's `config.json`, which has had several spellings for them."""

import math
from typing import Any

from primus_core.errors import ConfigError
from primus_core.model.parts import RopeScaling

type Config = dict[str, Any]

_LENGTH = "original_max_position_embeddings"
ROTARY_KEYS = ("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor", _LENGTH)
_STRETCH = {"factor": "factor", "original_positions": _LENGTH}
_SCALING_NAMES = {
    "linear": {"factor": "factor"},
    "llama3": _STRETCH | {"low_freq_factor": "low_freq_factor", "high_freq_factor": "high_freq_factor"},
    "yarn": _STRETCH
    | {"low_freq_factor": "beta_slow", "high_freq_factor": "beta_fast", "truncate": "truncate"},
    "longrope": _STRETCH | {"short_factor": "short_factor", "long_factor": "long_factor"},
}


class Rope(dict[str, Any]):
    """A config's `rope_parameters`, as transformers completes them."""

    def __init__(self, config: Config, default: Config) -> None:
        self.key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        if not isinstance(given := config.get(self.key) or default, dict):
            raise ConfigError(f"its {self.key} should be a JSON object")
        self |= {name: config[name] for name in ("partial_rotary_factor",) if config.get(name) is not None}
        self |= {"rope_theta": config["rope_theta"], _LENGTH: config["max_position_embeddings"]} | given
        self[_LENGTH] = config.get(_LENGTH, self[_LENGTH])
        self.type = self.get("rope_type", self.get("type", "default"))
        if self.type == "yarn":
            self["beta_fast"], self["beta_slow"] = self.get("beta_fast") or 32, self.get("beta_slow") or 1
            self["truncate"] = bool(self.get("truncate", True))
        implied = self.type == "longrope" or (self.type == "yarn" and "factor" in self)
        if implied and self.get("factor") is None and self[_LENGTH]:
            self["factor"] = config["max_position_embeddings"] / self[_LENGTH]

    @property
    def attention_factor(self) -> float:
        """The default of YaRN or LongRoPE."""
        stretch = math.log(max(self.get("factor") or 1, 1))
        return (
            math.sqrt(1 + stretch / math.log(self[_LENGTH])) if self.type == "longrope" else 1 + 0.1 * stretch
        )

    def fields(self) -> Config:
        fields = {"rope_theta": self["rope_theta"]}
        if self.type == "default":
            return fields
        if not (names := _SCALING_NAMES.get(self.type)):
            known = ", ".join(_SCALING_NAMES)
            raise ConfigError(f"the rope_type in its {self.key} is {self.type}, and Primus has {known}")
        if missing := [name for name in names.values() if self.get(name) is None]:
            raise ConfigError(f"its {self.key} lacks {missing[0]}")
        scaling = {f"rope_scaling.{ours}": self[theirs] for ours, theirs in names.items()}
        plain = self["factor"] == 1 and self.type != "longrope"
        return fields if plain else fields | {"rope_scaling.type": self.type} | scaling

    def require(self, needed: Config) -> None:
        """Refuses another value for these settings, and a set of them for each type of layer."""
        for name, value in self.items():
            close = isinstance(value, int | float) and math.isclose(value, needed.get(name, 0), rel_tol=1e-6)
            if isinstance(value, dict) or (name in needed and value is not None and not close):
                raise ConfigError(
                    f"its {self.key} has {name} {value}, which Primus does not support with rope_type {self.type}"
                )


def interleaved_sections(sections: list[int], pairs: int) -> list[int]:
    """The axes take turns for as long as the frequencies last, and the first axis has the rest."""
    if sum(sections) == pairs or len(sections) != 3:
        return sections
    others = [len(range(axis, min(3 * sections[axis], pairs), 3)) for axis in (1, 2)]
    return [pairs - sum(others), *others]


def scaling_config(scaling: RopeScaling) -> Config:
    names = _SCALING_NAMES[scaling.type]
    values = scaling.model_dump(mode="json")
    return {"rope_type": scaling.type} | {theirs: values[ours] for ours, theirs in names.items()}
