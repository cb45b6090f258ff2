"""The experiment that measures a model's held-out loss on an engine."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from primus_core.checkpoint.recorded import recorded_identity
from primus_core.checkpoint.store import Checkpoint
from primus_core.cluster.machine import find_machine
from primus_core.config.experiment import Experiment
from primus_core.data.images import may_read_images
from primus_core.errors import ConfigError
from primus_core.files import shown
from primus_core.inference.source import locate
from primus_core.launch.planning import world_size
from primus_core.loading.assemble import assemble, use_plugins
from primus_core.model.hub import weights_digest
from primus_core.settings.dotted import with_settings
from primus_core.settings.layers import absolute, file_layers, override_layers, value_layers
from primus_core.settings.setting import Layer
from primus_core.settings.variables import as_written

_EVERY_BATCH = 10**9
_MICRO_BATCH_TOKENS = 2048
# The rest of a run's settings are about its training or its machines. A checkpoint must not set `env` either.
_OF_THE_RUN = ("backend", "model", "data", "lora", "dpo", "kto", "distill", "optimizer", "parallel")
_OF_ITS_TRAINING = (
    "task",
    "global_batch_size",
    "micro_batch_size",
    "precision",
    "kernels",
    "seed",
    "vision_tower",
)
# A file is usually one that some model was trained with. The source alone decides the model.
_NOT_OF_A_FILE = ("output", "checkpoint", "log", "phases", "profile", "model", "lora")


def evaluation_of(
    name: str, step: int | str | None, file: str | None, overrides: Sequence[str], backend: str | None
) -> tuple[Experiment, Checkpoint | None]:
    """A run's own settings are the weakest, then come the file's, and then the overrides."""
    files = file_layers(absolute(file, Path.cwd())) if file else []
    files = [
        {key: each for key, each in layer.items() if key.split(".")[0] not in _NOT_OF_A_FILE}
        for layer in files
    ]
    flags = override_layers(overrides)
    use_plugins([*files, *flags])
    source, checkpoint = locate(name, step)
    given = {key for layer in (*files, *flags) for key in layer}
    if checkpoint:
        asked = next(
            (layer["backend"].value for layer in reversed(files + flags) if "backend" in layer), None
        )
        base = _of_a_run(checkpoint, backend or asked)
    elif not any(
        key.startswith(("data.files", "data.eval_files", "data.dataset", "eval.sets")) for key in given
    ):
        raise ConfigError(
            f"{shown(source)} is not a run, so name its data with --data.eval_files, or give --tasks"
        )
    else:
        base = {"model.from": source} | (
            {} if given & {"data.files", "data.dataset"} else {"data.held_out": 0}
        )
    fixed = {"eval": {"only": True, "patience": 0}, "checkpoint.enabled": False}
    steps = {} if checkpoint and checkpoint.experiment().data.mock else {"eval.steps": _EVERY_BATCH}
    where = f"the checkpoint of {shown(checkpoint.run)}" if checkpoint else "command line"
    files = [*_layers(base, where), *files, *_layers(steps | fixed, "primus eval")]
    experiment = assemble(files, flags, backend)
    if not checkpoint and experiment.objective.reference:
        problem = "this is measured against the weights that a run started from. Give the run as the source."
        raise experiment.error(problem, "train.task")
    return experiment, checkpoint


def with_small_batches(experiment: Experiment) -> Experiment:
    """The engines pad the last global batch with empty rows, which cost as much as any. The loss is the same."""
    counted = ("train.global_batch_size", "eval.steps")
    if experiment.data.mock or "command line" in map(experiment.origin, counted):
        return experiment
    parallel, ranks = experiment.parallel, world_size(experiment, find_machine(experiment))
    replicas = max(ranks // (parallel.tensor * parallel.pipeline * parallel.context), 1)
    rows = experiment.train.micro_batch_size or max(_MICRO_BATCH_TOKENS // experiment.data.seq_length, 1)
    micro_batches = 4 * parallel.pipeline if parallel.pipeline > 1 else 1  # so that a pipeline stays busy
    sizes = {"train.micro_batch_size": rows, "train.global_batch_size": rows * replicas * micro_batches}
    return with_settings(experiment, sizes)


def _of_a_run(checkpoint: Checkpoint, backend: str | None) -> dict[str, Any]:
    saved = checkpoint.experiment()
    whole = saved.to_dict()
    values = {name: whole[name] for name in _OF_THE_RUN if whole.get(name)}
    values |= {"train": {name: whole["train"][name] for name in _OF_ITS_TRAINING}}
    values["eval"] = {"sets": whole["eval"]["sets"], "steps": saved.eval.steps or 4}
    values["model"]["preset"] = None
    needs_its_start = saved.objective.reference
    if saved.lora and not needs_its_start:
        values["lora"]["from"] = None
    if backend in (None, saved.backend):
        # Some of the engine's own keys are refused without these.
        values["train"] |= {name: whole["train"][name] for name in ("recompute", "deterministic")}
        # Those weights may be gone, and nothing else needs them.
        if not (saved.lora or needs_its_start or _has_its_tower(checkpoint)):
            values["model"]["from"] = None
        return values | {saved.backend: whole.get(saved.backend), "checkpoint.from": str(checkpoint.path)}
    if needs_its_start:
        raise ConfigError(f"a run of {saved.train.task} is evaluated on its own backend, {saved.backend}")
    del values["backend"], values["optimizer"], values["parallel"], values["train"]["vision_tower"]
    return values | {"model": {"from": str(checkpoint.path)}, "lora": None}


def _has_its_tower(checkpoint: Checkpoint) -> bool:
    """Whether the run may read images, and its source is still there to give the tower and the processor."""
    saved = checkpoint.experiment()
    if not (may_read_images(saved) and (source := saved.model.from_)):
        return False
    if not Path(source).is_absolute():
        return True
    digest = recorded_identity(checkpoint).weights.get("model.from")
    return any(Path(source).glob("*.safetensors")) and weights_digest(source) == digest


def _layers(values: dict[str, Any], where: str) -> list[Layer]:
    return value_layers(as_written(values), where)
