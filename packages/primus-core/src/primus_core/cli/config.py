"""`primus config check`, `show` and `convert`."""

import json
import sys
from argparse import Namespace
from pathlib import Path

from primus_core.backend.plan import Machine
from primus_core.backend.registry import find_backend
from primus_core.config.layout import lay_out, smallest_world
from primus_core.config.load import load_experiment
from primus_core.config.writer import masked, to_short_yaml, to_yaml
from primus_core.data.entries import list_entries
from primus_core.errors import ConfigError
from primus_core.files import shown, write_whole
from primus_core.launch.place import sized
from primus_core.launch.planning import make_request, world_size
from primus_core.model.tensors import count_parameters
from primus_core.terminal import count


def check(arguments: Namespace) -> None:
    experiment = sized(load_experiment(arguments.file, arguments.overrides, backend=arguments.backend))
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


def convert(arguments: Namespace) -> None:
    experiment = load_experiment(arguments.file, arguments.overrides, backend=arguments.backend)
    target = Path(arguments.to).absolute() if arguments.to else None
    if target and target.exists():
        raise ConfigError(f"{shown(target)} exists already. Name a new file.")
    text = to_short_yaml(experiment, target.parent if target else Path.cwd())
    for note in experiment._notes:
        print(f"note: {note}", file=sys.stderr)
    if target:
        write_whole(target, text)
    print(f"Wrote {shown(target)}." if target else text.rstrip())
