"""The types of transformers model that Primus reads and writes: each class in this folder that has a `model_type`."""

from importlib import import_module
from pkgutil import iter_modules

from primus_core.errors import ConfigError
from primus_core.model.added import added_families
from primus_core.model.family import Family
from primus_core.model.rotary_config import Config

_MODULES = [import_module(f"{__name__}.{each.name}") for each in iter_modules(__path__)]
FAMILIES: dict[str, Family] = {
    each.model_type: each()
    for module in _MODULES
    for each in vars(module).values()
    if hasattr(each, "model_type")
}
_OTHER_TYPES = {name: family for family in FAMILIES.values() for name in family.other_types}


def family_in(config: Config) -> Family:
    """Of a multimodal model, only the language model is used."""
    named = language_part(config).get("model_type")
    if not (family := (FAMILIES | _OTHER_TYPES | added_families()).get(str(named))):
        raise ConfigError(
            f"its model_type is {named!r}, and Primus reads {', '.join(FAMILIES | added_families())}"
        )
    return family


def language_part(config: Config) -> Config:
    return config.get("text_config") or config


def with_defaults(whole: Config) -> Config:
    """The language model's keys as transformers completes them."""
    # The class around a language model has a switch of its own.
    tied = {"tie_word_embeddings": True} if whole.get("tie_word_embeddings") else {}
    return family_in(whole).completed(language_part(whole)) | tied
