"""`primus config check`, `show` and `convert`."""

import json
import math
import os
import sys
import textwrap
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from primus_core.backends.registry import find_backend
from primus_core.cluster.launcher import sized
from primus_core.config.experiment import Experiment
from primus_core.config.layout import lay_out, smallest_world
from primus_core.config.phases import each_phase
from primus_core.data.entries import list_entries
from primus_core.errors import ConfigError, PrimusError
from primus_core.files import shown
from primus_core.launch.planning import make_request, world_size
from primus_core.loading.load import load_experiment
from primus_core.loading.writer import masked, store, to_short_yaml, to_yaml
from primus_core.model.tensors import count_parameters
from primus_core.plan import Machine
from primus_core.terminal import count


def check(arguments: Namespace) -> int:
    if not arguments.more:
        found = _checked(arguments.file, arguments)
        if arguments.json:
            print(json.dumps(found, indent=2))
        return 0
    results: list[dict[str, Any]] = []
    for file in (arguments.file, *arguments.more):
        try:
            results.append({"file": file, "error": None} | _checked(file, arguments))
        except PrimusError as error:
            results.append({"file": file, "error": str(error)})
            print(f"error: {file} is not valid:\n{textwrap.indent(str(error), '  ')}", file=sys.stderr)
    valid = sum(not each["error"] for each in results)
    print(json.dumps(results, indent=2) if arguments.json else f"{valid} of {len(results)} files are valid.")
    return 0 if valid == len(results) else ConfigError.exit_code


def _checked(file: str | None, arguments: Namespace) -> dict[str, Any]:
    """What `--json` prints of a valid file. Without that flag, it is said in words here."""
    experiment = sized(load_experiment(file, arguments.overrides, backend=arguments.backend))
    # Judged for the machine that the file asks for, not for this one.
    machine = Machine("cpu") if experiment.launch.device == "cpu" else Machine("gpu", name="GPU")
    phases = each_phase(experiment)
    notes = list(
        dict.fromkeys([*experiment._notes, *(note for each in phases for note in _notes(each, machine))])
    )
    parameters, smallest = count_parameters(experiment.model), math.lcm(*map(smallest_world, phases))
    if not arguments.json:
        print(
            *(f"note: {note}" for note in notes),
            f"{file or 'The default experiment'} is valid: {experiment.model.name} ({count(parameters)} "
            f"parameters) on {experiment.backend}. The smallest world size for its layout is {smallest}.",
            sep="\n",
            flush=True,
        )
    return {
        "backend": experiment.backend,
        "parameters": parameters,
        "smallest_world_size": smallest,
        "notes": notes,
    }


def _notes(experiment: Experiment, machine: Machine) -> list[str]:
    """Raises ConfigError for what the backend cannot run."""
    notes: list[str] = []
    if backend := find_backend(experiment.backend):
        notes += backend.plan(
            make_request(experiment, backend, machine, Path(experiment.output or "runs"))
        ).notes
    else:
        lay_out(experiment, world_size(experiment, machine))
        notes.append(f"primus-{experiment.backend} is not installed, so only the neutral keys were checked")
    # A dataset may be a download, and a check needs no network.
    for key in ["data.files"] * (not experiment.data.dataset) + experiment.eval_keys:
        try:
            list_entries(experiment, key, urls=False)
        except ConfigError as error:
            notes.append(f"{error} (`train` needs it, on the machine where it runs)")
    return notes


def show(arguments: Namespace) -> None:
    experiment = load_experiment(arguments.file, arguments.overrides, backend=arguments.backend)
    print(json.dumps(masked(experiment), indent=2) if arguments.json else to_yaml(experiment).rstrip())
    _note_withheld(experiment)


def convert(arguments: Namespace) -> None:
    experiment = load_experiment(arguments.file, arguments.overrides, backend=arguments.backend)
    target = Path(arguments.to).absolute() if arguments.to else None
    if target and target.exists():
        raise ConfigError(f"{shown(target)} exists already. Name a new file.")
    for note in experiment._notes:
        print(f"note: {note}", file=sys.stderr)
    if target:
        store(target, partial(to_short_yaml, experiment, target.parent))
        print(f"Wrote {shown(target)}.")
    else:
        print(to_short_yaml(experiment, Path.cwd()).rstrip())
        _note_withheld(experiment)


def _note_withheld(experiment: Experiment) -> None:
    env = masked(experiment)["env"]
    if names := [k for k, v in experiment.env.items() if env[k] == f"${{{k}}}" and os.environ.get(k) != v]:
        print(
            f"note: to train from this text, export the private variables: {' '.join(names)}", file=sys.stderr
        )
