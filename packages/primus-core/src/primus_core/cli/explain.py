"""`primus config explain`."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from primus_core.backends.registry import find_backend
from primus_core.config import keys
from primus_core.config.experiment import Experiment
from primus_core.config.secrets import is_credential
from primus_core.config.verdicts import Refused, Verdict
from primus_core.errors import ConfigError, suggest
from primus_core.loading.load import load_experiment
from primus_core.loading.writer import masked, shown_setting
from primus_core.settings.dotted import flatten
from primus_core.settings.variables import as_written
from primus_core.terminal import print_table


def explain(arguments: Namespace) -> None:
    file, asked = arguments.file, list(arguments.keys)
    if file and not Path(file).is_file() and not file.endswith((".yaml", ".yml")):
        file, asked = None, [file, *asked]
    try:
        experiment = load_experiment(file, arguments.overrides, backend=arguments.backend)
    except Refused as error:
        _print_verdicts(error.verdicts, {}, arguments.json)
        raise
    verdicts = experiment._verdicts
    if verdicts and all(name in verdicts for name in asked):
        chosen_verdicts = {name: verdicts[name] for name in asked or verdicts}
        _print_verdicts(chosen_verdicts, flatten(masked(experiment)), arguments.json)
        return
    values = flatten(masked(experiment))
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


def _print_verdicts(verdicts: dict[str, Verdict], values: dict[str, Any], as_json: bool) -> None:
    """For a file in another tool's format: what became of each of its keys."""
    rows: list[dict[str, Any]] = [
        {
            "key": key,
            "value": _shown(key, each.setting.value),
            "origin": each.setting.where,
            "status": each.status,
            "sets": {name: values.get(name) for name in each.sets},
            "why": each.why,
        }
        for key, each in verdicts.items()
    ]
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    table = []
    for row in rows:
        sets = ", ".join(
            f"{name} = {_text(value)}" if values else name for name, value in row["sets"].items()
        )
        # The file's name would fill half of each line.
        origin = row["origin"].rpartition("/")[2]
        table.append((row["key"], row["status"], origin, "; ".join(filter(None, [sets, row["why"]]))))
    print_table(("key", "status", "set by", "result"), table)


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
    replaced = [{"value": _shown(key, each.value), "origin": each.where} for each in reversed(history[:-1])]
    return {
        "key": key,
        "value": value,
        "origin": history[-1].where if history else "default",
        "written_as": history[-1].spelling if history else key,
        "replaced": replaced,
        "description": keys.describe(key) if key in keys.fields() else "",
    }


def _shown(key: str, value: Any) -> Any:
    """A value that the run does not use, and that `masked` therefore has not seen."""
    text = as_written(value)
    return "***" if is_credential(key.rpartition(".")[2], str(text)) else shown_setting(key, text)


def _story(row: dict[str, Any]) -> str:
    spelled = f" as {row['written_as']}" if row["written_as"].replace("-", "_") != row["key"] else ""
    return f"{row['origin']}{spelled}" + "".join(
        f", over {_text(old['value'])} ({old['origin']})" for old in row["replaced"]
    )


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
