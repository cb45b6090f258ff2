"""From keys as typed to the keys of the schema: short forms, engines' own names, and unknown ones."""

from dataclasses import replace
from functools import cached_property

from primus_core.backends.protocol import Backend
from primus_core.backends.registry import backend_names, native_schema
from primus_core.config import keys
from primus_core.config.native import NativeKey
from primus_core.errors import ConfigError, suggest
from primus_core.settings.setting import Layer, Setting

# What other tools call our keys, for mistakes that spelling alone would not place.
_KNOWN_AS = {
    "num_hidden_layers": "model.num_layers",
    "intermediate_size": "model.ffn_hidden_size",
    "num_attention_heads": "model.num_heads",
    "num_key_value_heads": "model.num_kv_heads",
    "rms_norm_eps": "model.norm_eps",
    "learning_rate": "optimizer.lr",
    "batch_size": "train.global_batch_size",
    "output_dir": "output",
}


class KeyResolver:
    """Resolves the keys of each layer, and collects the mistakes in them."""

    def __init__(self, name: str, backend: Backend | None) -> None:
        self.name, self.backend = name, backend
        self.aliases = {alias.native: alias for alias in backend.aliases} if backend else {}
        self.problems: list[ConfigError] = []

    @cached_property
    def schema(self) -> dict[str, NativeKey]:
        """The engine's keys under each of their names. Slow until cached, so read only when needed."""
        found = native_schema(self.backend) if self.backend else []
        return {name: key for key in found for name in key.other_names} | {key.name: key for key in found}

    def resolve(self, layer: Layer, *, command_line: bool = False) -> Layer:
        resolved: Layer = {}
        for typed, as_typed in layer.items():
            try:
                found = self._resolve(typed, as_typed, command_line)
            except ConfigError as problem:
                self.problems.append(problem)
                continue
            if found is None:
                continue
            key, setting = found
            if first := resolved.get(key):
                self.problems.append(setting.error(f"given twice: {first.where} sets it as {first.spelling}"))
            resolved[key] = setting
        return resolved

    def _resolve(self, key: str, setting: Setting, command_line: bool) -> tuple[str, Setting] | None:
        head, _, rest = key.partition(".")
        if key == "model" and isinstance(setting.value, str):
            return "model.preset", setting
        if command_line and key in self.aliases and isinstance(setting.value, str):
            return self._native(key, setting)  # such as Megatron's `--optimizer muon`
        if key in keys.sections() or key == "env" or (not rest and key in backend_names()):
            return self._section(key, setting)
        if (
            key in keys.fields()
            or head == "env"
            or key.startswith(("data.fields.", "data.template_options.", "eval.sets."))
        ):
            return key, setting
        if head == self.name and self.backend:
            return self._native(rest, setting)
        if head in backend_names():
            return key, setting
        if command_line and self.backend and (head not in keys.sections() or self._is_native(key)):
            return self._native(key, setting, bare=True)
        raise self._unknown(key, setting)

    def _is_native(self, key: str) -> bool:
        # An engine's sections may share their names with ours, as TorchTitan's `optimizer` does.
        return key in self.aliases or (
            self.backend is not None and self.backend.nested and key in self.schema
        )

    def _section(self, key: str, setting: Setting) -> tuple[str, Setting] | None:
        optional = key in keys.sections() and keys.is_optional(keys.sections()[key])
        if setting.value is None and optional:
            return key, setting
        if setting.value is None or setting.value == {}:
            return None
        if key == "env":
            raise setting.error("expected a section of variables, such as env.NCCL_DEBUG=INFO")
        inner = [name for name in keys.fields() if name.startswith(key + ".")]
        example = f", such as {inner[0]}" if inner else ""
        raise setting.error(f"expected a section of keys{example}; got {setting.value!r}")

    def _native(self, name: str, setting: Setting, *, bare: bool = False) -> tuple[str, Setting]:
        if name not in self.aliases:
            if name not in self.schema:
                raise self._unknown_native(name, setting, bare)
            name = self.schema[name].name
        if alias := self.aliases.get(name):
            try:
                return alias.neutral, replace(setting, value=alias.to_neutral(setting.value))
            except ValueError as error:
                raise setting.error(str(error)) from error
        if (refused := self.schema[name].refused) and setting.value is not None:
            raise setting.error(refused)
        return f"{self.name}.{name}", setting

    def _unknown_native(self, name: str, setting: Setting, bare: bool) -> ConfigError:
        usable = [each for each, key in self.schema.items() if not key.refused]
        if not bare:
            return setting.error(f"{self.name} has no such setting.{suggest(name, usable)}")
        hint = _same_last_word(name) or suggest(name, [*keys.fields(), *usable])
        return setting.error(f"unknown key.{hint}")

    def _unknown(self, key: str, setting: Setting) -> ConfigError:
        head = key.partition(".")[0]
        if head == "phases":
            return setting.error(
                "phases takes a list. Begin each phase with a dash, as in `- after_tokens: 10B`."
            )
        if parent := next(
            (each for each in keys.fields() if key.startswith(each + ".") and each != "env"), None
        ):
            return setting.error(f"{parent} takes a value, not a section of keys")
        if key in self.aliases:
            hint = f" Did you mean {self.aliases[key].neutral}?"
        elif head in keys.sections():
            siblings = [each for each in keys.fields() if each.startswith(head + ".")]
            by_name = {each.removeprefix(head + "."): each for each in siblings}
            near = suggest(key.removeprefix(head + "."), by_name).replace("mean ", f"mean {head}.")
            hint = (
                near if f"{key}s" in siblings else _same_last_word(key) or near
            ) or f" {head} has: {', '.join(by_name)}."
        else:
            top = [each for each in (*keys.sections(), *keys.fields()) if "." not in each]
            top += ["extends", *backend_names()]
            hint = suggest(head, top) or _same_last_word(key) or f" A file has: {', '.join(top)}."
        return setting.error(f"unknown key.{hint}")


def _same_last_word(key: str) -> str:
    word = key.rpartition(".")[2]
    found = [each for each in keys.fields() if each.rpartition(".")[2] == word or each == _KNOWN_AS.get(word)]
    return f" Did you mean {' or '.join(found)}?" if found else ""
