"""An experiment as it is shown and stored: resolved, loadable, and with secrets masked."""

import os
from pathlib import Path
from typing import Any

import yaml

from primus_core.config import keys
from primus_core.config.assemble import PATHS, PATHS_OR_IDS, load_preset
from primus_core.config.experiment import Experiment
from primus_core.config.secrets import mask
from primus_core.config.variables import escape


def masked(experiment: Experiment) -> dict[str, Any]:
    return experiment.to_dict() | {"env": mask(experiment.env)}


def to_yaml(experiment: Experiment) -> str:
    return _dump(experiment.to_dict())


def to_short_yaml(experiment: Experiment, folder: Path) -> str:
    """Only what differs from the defaults and the preset, for a file in `folder`."""
    model, whole = experiment.model, keys.flatten(experiment.to_dict())
    preset = (
        keys.flatten({"model": load_preset(model.preset).model_dump(mode="json")}) if model.preset else {}
    )
    kept = {}
    for key, value in whole.items():
        history = experiment._history.get(key, [])
        inherited = [each.where.startswith(("preset ", "config.json of ")) for each in history]
        field = keys.fields().get(key)
        if any(inherited):
            same = inherited[-1] or (key in preset and preset[key] == value)
        else:
            # Naming any key of an optional section switches it on.
            optional = key.startswith(("lora.", "model.")) and key.count(".") > key.startswith("model.")
            same = field is not None and not optional and value == field.default
        if key == "backend" or (history and not same):
            kept[key] = _relative(value, folder) if key in (*PATHS, *PATHS_OR_IDS) else value
    return _dump(keys.nest(kept))


def _relative(value: Any, folder: Path) -> Any:
    """Paths below the working folder stay relative, so that the file can move with them."""
    if isinstance(value, list):
        return [_relative(item, folder) for item in value]
    if isinstance(value, dict):
        return {name: _relative(item, folder) for name, item in value.items()}
    if isinstance(value, str) and Path(value).is_relative_to(Path.cwd()):
        path = os.path.relpath(value, folder)
        return path if path.startswith(".") else f"./{path}"
    return value


def _dump(experiment: dict[str, Any]) -> str:
    values = _escaped(experiment)
    if "env" in values:
        values["env"] = mask(values["env"])
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return escape(value) if isinstance(value, str) else value


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)
