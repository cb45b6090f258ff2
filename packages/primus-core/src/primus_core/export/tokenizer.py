"""The tokenizer of an export, and the ids of the special tokens in its config and generation settings."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from primus_core.checkpoint.recorded import recorded_identity
from primus_core.checkpoint.store import Checkpoint
from primus_core.config.experiment import Experiment
from primus_core.config.presets import preset_layers
from primus_core.data.entries import list_entries
from primus_core.data.export import write_tokenizer
from primus_core.data.tokenizer import load_tokenizer
from primus_core.errors import ConfigError
from primus_core.model.families import language_part
from primus_core.model.hub import fetch, fetch_json
from primus_core.model.rotary_config import Config
from primus_core.settings.dotted import with_settings
from primus_core.settings.setting import Setting

_GENERATION = "generation_config.json"


@dataclass(frozen=True)
class SpecialIds:
    """What the exported tokenizer says. With none, the source's ids stand as they are."""

    KEYS: ClassVar = ("bos_token_id", "eos_token_id", "pad_token_id")
    tokenizer: str | None = None
    stops: list[int] = field(default_factory=list)
    """The tokens that the run trained to end a turn or a document."""

    @property
    def _folder(self) -> str | None:
        return None if self.tokenizer == "bytes" else self.tokenizer

    def for_config(self, source: str | None) -> Config:
        ids = self._ids(source, "config.json")
        # transformers fills in a key that is missing with some other model's id.
        return dict.fromkeys(self.KEYS) | ids if self.tokenizer or not source else ids

    def for_generation(self, source: str | None) -> Config:
        settings = _read(source, _GENERATION) or _read(self._folder, _GENERATION)
        # With this mark, transformers would make the settings anew from config.json.
        settings = {
            key: value for key, value in settings.items() if key not in (*self.KEYS, "_from_model_config")
        }
        return settings | self._ids(source, _GENERATION, "config.json")

    def _ids(self, source: str | None, *files: str) -> Config:
        """The tokenizer's folder speaks first, then the model's, then the tokenizer itself."""
        said = [_read(self._folder, file) for file in files]
        said += (
            [self._still_valid(source, _read(source, file)) for file in files]
            if source != self._folder
            else []
        )
        said.append(self._of_the_tokenizer())
        ids = {
            key: each[key] for each in reversed(said) for key in self.KEYS if each.get(key) not in (None, [])
        }
        if not set(self.stops) <= set(named := listed(ids.get("eos_token_id"))):
            ids["eos_token_id"] = list(dict.fromkeys(named + self.stops))
        return ids

    def _of_the_tokenizer(self) -> Config:
        if not self.tokenizer:
            return {}
        tokenizer = load_tokenizer(self.tokenizer)
        ids = {"eos_token_id": tokenizer.eos, "bos_token_id": tokenizer.bos[0] if tokenizer.bos else None}
        pad = _read(self._folder, "tokenizer_config.json").get("pad_token")
        pad = pad.get("content") if isinstance(pad, dict) else pad
        return ids | {"pad_token_id": pad and tokenizer.backend().token_to_id(pad)}

    def _still_valid(self, source: str | None, said: Config) -> Config:
        """Without the ids that mean another token to the run's tokenizer."""
        if self.tokenizer == "bytes":
            return {}
        if not (source and self.tokenizer and fetch(source, "tokenizer.json", required=False)):
            return said
        old, new = (load_tokenizer(name).backend() for name in (source, self.tokenizer))
        return {
            key: said[key]
            for key in self.KEYS
            if all(
                each >= 0 and old.id_to_token(each) == new.id_to_token(each) for each in listed(said.get(key))
            )
            and key in said
        }


def ship_tokenizer(checkpoint: Checkpoint, choice: bool | str, folder: Path, notes: list[str]) -> SpecialIds:
    if choice is False:
        return SpecialIds()
    experiment, identity = checkpoint.experiment(), recorded_identity(checkpoint)
    tokenized = bool(identity.tokenizer) if identity.data else _reads_text(experiment)
    if isinstance(choice, str):
        if tokenized:
            raise ConfigError(
                "--tokenizer: this run tokenized its own text, so the export has that tokenizer"
            )
        experiment = with_settings(experiment, {"data.tokenizer": choice})
    elif not tokenized and experiment.data.tokenizer in ("bytes", _of_the_preset(experiment)):
        notes.append(
            "the run read token files, so no tokenizer is included. --tokenizer NAME adds the one that made them."
        )
        return SpecialIds()
    name = experiment.data.tokenizer
    try:
        stops = write_tokenizer(experiment, folder)
        # llama.cpp converts a SentencePiece vocabulary from this file.
        if name != "bytes" and (path := fetch(name, "tokenizer.model", required=False)):
            shutil.copyfile(path, folder / path.name)
    except ConfigError as error:
        raise ConfigError(f"the run's tokenizer: {error}. --no-tokenizer exports without it.") from error
    return SpecialIds(name, stops)


def listed(ids: Any) -> list[int]:
    return [] if ids is None else ids if isinstance(ids, list) else [ids]


def _read(source: str | None, file: str) -> Config:
    values = fetch_json(source, file, required=False) if source else {}
    return values | {key: value for key, value in language_part(values).items() if value is not None}


def _reads_text(experiment: Experiment) -> bool:
    """For a checkpoint that does not record it. Files that are gone by now are judged by their names."""
    if not experiment.data.files or experiment.objective.conversations:
        return True
    try:
        paths = [path for entry in list_entries(experiment, "data.files") for path in entry.paths]
    except ConfigError:
        paths = [Path(each.path) for each in experiment.data.entries("files")]
    return any(path.suffix not in (".idx", ".bin", "") for path in paths)


def _of_the_preset(experiment: Experiment) -> str | None:
    """The tokenizer that a shipped preset brings, unless the weights bring theirs."""
    preset = experiment.model.preset
    if experiment.model.from_ or not preset or Path(preset).is_absolute():
        return None
    _, layers = preset_layers(Setting(preset, "the run", Path.cwd(), "model.preset"))
    return next(
        (layer["data.tokenizer"].value for layer in reversed(layers) if "data.tokenizer" in layer), None
    )
