"""`primus train`."""

from argparse import Namespace

from primus_core.backends.registry import require_backend
from primus_core.cluster.launcher import sized
from primus_core.cluster.machine import find_machine
from primus_core.files import shown
from primus_core.launch import train as launch
from primus_core.launch.folder import choose_folder
from primus_core.launch.planning import make_plan
from primus_core.launch.start import with_saved_values
from primus_core.launch.submit import runs_elsewhere, submit_training
from primus_core.loading.load import load_stage
from primus_core.loading.published import fit_preset


def train(arguments: Namespace) -> int:
    experiment = sized(load_stage(arguments.file, arguments.overrides, arguments.backend, arguments.stage))
    experiment, folder = fit_preset(experiment), choose_folder(experiment)
    if runs_elsewhere(experiment):
        return submit_training(with_saved_values(experiment, folder), folder, dry_run=arguments.dry_run)
    backend = require_backend(experiment.backend)
    if arguments.dry_run:
        print(make_plan(experiment, backend, find_machine(experiment), folder)[0].model_dump_json(indent=2))
        return 0
    first_try = (
        arguments.file is None
        and not (experiment.data.files or experiment.data.dataset)
        and experiment.model.preset == "tiny"
    )
    advice = _next_steps(
        arguments.program, shown(folder), experiment.train.steps, experiment.checkpoint.enabled
    )
    return launch.train(experiment, backend, folder, advice if first_try else [])


def _next_steps(program: str, folder: str, steps: int, saved: bool) -> list[str]:
    tries = {
        "train on your own text": "train --data.files my_text.txt",
        "see the real models": "models",
        "start an experiment file": "config show > experiment.yaml",
    }
    if saved:
        tries["train this one further"] = f"train {folder}/experiment.yaml --train.steps {2 * steps}"
        tries["open it in transformers"] = f"export {folder} --to my_model"
    return ["What to try next:", *(f"  {what:<25} {program} {command}" for what, command in tries.items())]
