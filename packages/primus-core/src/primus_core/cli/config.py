"""`primus config check`, `show` and `explain`."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from primus_core.backend.plan import Machine
from primus_core.backend.registry import find_backend
from primus_core.config import keys
from primus_core.config.experiment import Experiment
from primus_core.config.layout import lay_out, smallest_world
from primus_core.config.load import load_experiment
from primus_core.config.writer import is_secret, masked, to_yaml
from primus_core.data.entries import list_entries
from primus_core.errors import ConfigError, suggest
from primus_core.launch.planning import make_request, world_size
from primus_core.model.tensors import count_parameters
from primus_core.terminal import count, print_table


def check(arguments: Namespace) -> None:
    experiment = load_experiment(arguments.file, arguments.overrides, backend=arguments.backend)
    # Judged for the machine that the file asks for, not for this one.
    machine = Machine("cpu") if experiment.launch.device == "cpu" else Machine("gpu", name="GPU")
    notes = list(experiment._notes)
    if backend := find_backend(experiment.backend):
        notes += backend.plan(
            make_request(experiment, backend, machine, Path(experiment.output or "runs"))
        ).notes
    else:
        lay_out(experiment, world_size(experiment, machine))
        notes.append(f"primus-{experiment.backend} is not installed, so only the neutral keys were checked")
    # A dataset may be a download.
    for key in ("data.eval_files",) if experiment.data.dataset else ("data.files", "data.eval_files"):
        try:
            list_entries(experiment, key)
        except ConfigError as error:
            notes.append(f"{error} (`train` needs it, on the machine where it runs)")
    parameters, smallest = count_parameters(experiment.model), smallest_world(experiment)
    if arguments.json:
        found = {"backend": experiment.backend, "parameters": parameters, "smallest_world_size": smallest}
        print(json.dumps(found | {"notes": notes}, indent=2))
        return
    for note in notes:
        print(f"note: {note}")
    print(
        f"{arguments.file or 'The default experiment'} is valid: {experiment.model.name} ({count(parameters)} "
        f"parameters) on {experiment.backend}. The smallest world size for its layout is {smallest}."
    )


def show(arguments: Namespace) -> None:
    experiment = load_experiment(arguments.file, arguments.overrides, backend=arguments.backend)
    print(json.dumps(masked(experiment), indent=2) if arguments.json else to_yaml(experiment).rstrip())


def explain(arguments: Namespace) -> None:
    file, asked = arguments.file, list(arguments.keys)
    if file and not Path(file).is_file() and not file.endswith((".yaml", ".yml")):
        file, asked = None, [file, *asked]
    experiment = load_experiment(file, arguments.overrides, backend=arguments.backend)
    values = keys.flatten(masked(experiment))
    chosen = [key for name in asked for key in _matching(experiment, name, values)]
    rows = [
        _explained(experiment, key, values[key])
        for key in chosen or values
        if chosen or experiment.origin(key)
    ]
    if arguments.json:
        print(json.dumps(rows, indent=2))
        return
    print_table(("key", "value", "set by"), [(row["key"], _text(row["value"]), _story(row)) for row in rows])
    if len(rows) == 1 and rows[0]["description"]:
        print(f"\n{rows[0]['description']}")


def _matching(experiment: Experiment, name: str, values: dict[str, Any]) -> list[str]:
    name = name if name.startswith("env.") else name.replace("-", "_")
    backend = find_backend(experiment.backend)
    native = name.removeprefix(experiment.backend + ".")
    name = (
        next((each.neutral for each in backend.aliases if each.native == native), name) if backend else name
    )
    found = [
        key for key in values if key in (name, f"{experiment.backend}.{name}") or key.startswith(name + ".")
    ]
    if not found:
        raise ConfigError(f"this experiment has no key {name}.{suggest(name, values)}")
    return found


def _explained(experiment: Experiment, key: str, value: Any) -> dict[str, Any]:
    history = experiment._history.get(key, [])
    replaced = [
        {
            "value": "***" if key.startswith("env.") and is_secret(key[4:], each.value) else each.value,
            "origin": each.where,
        }
        for each in reversed(history[:-1])
    ]
    return {
        "key": key,
        "value": value,
        "origin": history[-1].where if history else "default",
        "written_as": history[-1].spelling if history else key,
        "replaced": replaced,
        "description": keys.describe(key) if key in keys.fields() else "",
    }


def _story(row: dict[str, Any]) -> str:
    spelled = f" as {row['written_as']}" if row["written_as"].replace("-", "_") != row["key"] else ""
    return f"{row['origin']}{spelled}" + "".join(
        f", over {_text(old['value'])} ({old['origin']})" for old in row["replaced"]
    )


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
