"""A file and a command line in; a checked Experiment out."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from primus_core.config.experiment import Experiment
from primus_core.loading.amd import is_amd_file
from primus_core.loading.assemble import assemble
from primus_core.settings.layers import absolute, file_layers, override_layers, value_layers
from primus_core.settings.setting import Layer

type File = str | os.PathLike[str] | Mapping[str, Any] | None
type Overrides = Sequence[str] | Mapping[str, Any]


def load_experiment(
    file: File = None, overrides: Overrides = (), *, backend: str | None = None
) -> Experiment:
    """Read an experiment as `primus train FILE OVERRIDES...` does. Raises ConfigError.

    Either may be a dict instead. `backend` wins over the file's own, as `primus-<backend>` does.
    """
    return load_stage(file, overrides, backend, None)


def load_stage(file: File, overrides: Overrides, backend: str | None, stage: str | None) -> Experiment:
    """`stage` is `pretrain` or `posttrain`, where the command line has that word."""
    experiment = load_shape(file, overrides, backend, stage)
    drawn_by_the_engine = not experiment.model.from_ and experiment.model.init != "portable"
    if experiment.objective.reference and drawn_by_the_engine:
        raise experiment.error(
            "the initial weights are the reference. Name them in model.from.", "train.task"
        )
    if experiment.lora and drawn_by_the_engine:
        keys = (f"lora.{name}" for name in experiment.lora.model_dump(by_alias=True))
        raise experiment.error("LoRA needs weights to start from. Name them in model.from.", *keys)
    return experiment


def load_shape(
    file: File,
    overrides: Overrides,
    backend: str | None,
    stage: str | None = None,
) -> Experiment:
    """An experiment that need not name its initial weights, which is enough for a projection."""
    files = value_layers(file, "the experiment") if isinstance(file, Mapping) else []
    if isinstance(file, str | os.PathLike):
        *files, own = file_layers(path := absolute(Path(file), Path.cwd()))
        files.append(_following_its_folder(own, path))
    if isinstance(overrides, Mapping):
        flags = value_layers(overrides, "the overrides")
    else:
        flags = override_layers(shlex.split(overrides) if isinstance(overrides, str) else overrides)
    if is_amd_file(files):
        from primus_core.loading.amd.read import read

        return _fitted(read(files, flags, backend, stage))
    experiment = assemble(files, flags, backend)
    if files and not any(files):
        experiment._notes.append(f"{file} has no settings, so the defaults are used")
    if stage and (stage == "pretrain") == experiment.objective.conversations:
        problem = f"this is {experiment.train.task}, which `train {stage}` does not run. Use `train FILE`."
        raise experiment.error(problem, "train.task")
    return _fitted(experiment)


def _following_its_folder(layer: Layer, file: Path) -> Layer:
    """A run's own file trains the folder that it lies in, also after that was moved or copied."""
    if file.name != "experiment.yaml" or not file.with_name("events.jsonl").exists() or "output" not in layer:
        return layer
    old = str(layer["output"].value)
    return layer | {
        key: replace(setting, value=str(file.parent / Path(setting.value).relative_to(old)))
        for key in ("output", "model.from", "lora.from")
        if (setting := layer.get(key))
        and Path(old).is_absolute()
        and Path(str(setting.value)).is_relative_to(old)
    }


def _fitted(experiment: Experiment) -> Experiment:
    if not experiment.model.from_ or experiment.model.preset:
        return experiment
    from primus_core.loading.published import fit_to_source

    return fit_to_source(experiment)
