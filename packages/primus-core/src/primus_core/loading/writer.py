"""An experiment as it is shown and stored: resolved, loadable, and with private values withheld."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

from primus_core.config import keys
from primus_core.config.experiment import Experiment
from primus_core.config.secrets import rewrite_options, shown_value, stored_value, write_private
from primus_core.files import write_whole
from primus_core.loading.assemble import PATHS_OR_IDS, load_preset, takes_paths
from primus_core.settings.dotted import flatten, nest
from primus_core.settings.variables import as_written

type Hide = Callable[[str, str], str]
"""`shown_value` or `stored_value`."""


def masked(experiment: Experiment) -> dict[str, Any]:
    return hidden(experiment.to_dict() | _written(experiment))


def masked_env(experiment: Experiment, env: Mapping[str, str]) -> dict[str, str]:
    """`env` is the workers' whole environment, which the file's own is a part of."""
    written = _written(experiment)["env"]
    referring = {name: text for name, text in written.items() if text != experiment.env[name]}
    return {name: shown_value(name, text) for name, text in (as_written(dict(env)) | referring).items()}


def hidden(values: dict[str, Any], hide: Hide = shown_value) -> dict[str, Any]:
    """An experiment's values, with `hide` applied to every environment variable that they set."""
    launch = dict(values.get("launch", {}))
    for name in ("slurm", "container"):
        if (section := launch.get(name)) and "options" in section:
            commas = name == "slurm" or section.get("runtime") == "apptainer"
            options = rewrite_options(section["options"], lambda k, v: f"{k}={hide(k, v)}", commas=commas)
            launch[name] = section | {"options": list(options)}
    changed = {"launch": launch, "env": {k: hide(k, v) for k, v in values.get("env", {}).items()}}
    return {key: changed.get(key, value) for key, value in values.items()}


def shown_setting(key: str, text: Any) -> Any:
    """What may be shown of one value as written, which may be of the wrong type for its key."""
    if key.startswith("env.") and isinstance(text, str):
        return shown_value(key.removeprefix("env."), text)
    head, _, _ = key.partition(".")
    in_options = head == "launch" and "options" in f"{key} {text}" and "=" in str(text)
    return "***" if text is not None and (head == "env" or in_options) else text


def to_yaml(experiment: Experiment, hide: Hide = shown_value) -> str:
    return _dump(hidden(_loadable(experiment), hide))


def store(path: Path, text: Callable[[Hide], str]) -> None:
    """Write an experiment file that trains as the original does, so with its private values."""
    whole = text(stored_value)
    (write_whole if whole == text(shown_value) else write_private)(path, whole)


def to_short_yaml(experiment: Experiment, folder: Path, hide: Hide = shown_value) -> str:
    """Only what differs from the defaults and the preset, for a file in `folder`."""
    model, whole = experiment.model, flatten(_loadable(experiment))
    preset = flatten({"model": load_preset(model.preset).model_dump(mode="json")}) if model.preset else {}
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
            kept[key] = _with_relative_paths(key, value, folder)
    return _dump(hidden(nest(kept), hide))


def _with_relative_paths(key: str, value: Any, folder: Path) -> Any:
    if key == "phases":
        return [
            nest({k: _with_relative_paths(k, v, folder) for k, v in flatten(each).items()}) for each in value
        ]
    return _relative(value, folder) if takes_paths(key) or key in PATHS_OR_IDS else value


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


def _written(experiment: Experiment) -> dict[str, Any]:
    """The sections in which `${VAR}` stays a reference: `env`, and those of the backends that do not run."""
    env = {name: _source(experiment, f"env.{name}", value) for name, value in experiment.env.items()}
    unused = {name: values for name, values in experiment._engines.items() if name != experiment.backend}
    return {"env": env, **as_written(unused)}


def _loadable(experiment: Experiment) -> dict[str, Any]:
    # Through JSON, so that the engine's settings are resolved as the neutral keys are.
    values: dict[str, Any] = as_written(json.loads(json.dumps(experiment.to_dict())))
    for name in ("slurm", "container"):
        if (section := getattr(experiment.launch, name)) and section.options:
            options = _source(experiment, f"launch.{name}.options", list(section.options))
            values["launch"][name]["options"] = options if isinstance(options, list) else [options]
    return values | _written(experiment)


def _source(experiment: Experiment, key: str, value: Any) -> Any:
    history = experiment._history.get(key)
    return as_written(history[-1].value if history else value)


def _dump(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)
