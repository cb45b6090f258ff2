"""`model.from` naming a run or a PEFT adapter, and fixing each name to the files that it means today."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from primus_core.config.experiment import Experiment
from primus_core.config.keys import flatten
from primus_core.config.settings import Layer, Setting
from primus_core.errors import ConfigError
from primus_core.files import shown
from primus_core.model.adapter_source import adapter_folder, adapter_layer, base_of
from primus_core.model.hub import at_commit
from primus_core.model.huggingface import imported_layer
from primus_core.run.checkpoints import INITIAL, RECORD, Checkpoint, digest, pick, read_record

type Resolved = dict[str, str]


def is_run(source: object) -> bool:
    """A run folder, or that of one checkpoint."""
    folder = Path(str(source))
    marked = any((folder / name).exists() for name in (RECORD, "checkpoints", "events.jsonl"))
    return folder.is_absolute() and marked and not (folder / "config.json").exists()


def source_layer(named: Setting, source: Any) -> Layer:
    """The settings that `model.from` brings."""
    try:
        if is_run(source):
            return _run_layer(named, source)
        if isinstance(source, str) and (base := base_of(source)):
            return adapter_layer(named, source, base)
    except ConfigError as error:
        raise named.error(str(error)) from error
    return imported_layer(named, source)


def _run_layer(named: Setting, source: str) -> Layer:
    """Its model, its tokenizer and its adapter's shape."""
    checkpoint = pick(Path(source), None)
    saved = checkpoint.experiment()
    values = {
        "model": saved.model.model_dump(mode="json", exclude={"preset", "from_", "init"}),
        "data": {"tokenizer": _tokenizer_of(checkpoint) or source},
        "lora": saved.lora.model_dump(mode="json", exclude={"from_"})
        if saved.lora and saved.model.from_
        else None,
    }
    where = f"the checkpoint of {named.value}"
    given = {key: value for key, value in flatten(values).items() if value is not None}
    return {key: replace(named, value=value, where=where, spelling=key) for key, value in given.items()}


def _tokenizer_of(checkpoint: Checkpoint) -> str | None:
    """A run on token files knows none, unless one was named."""
    name, identity = checkpoint.experiment().data.tokenizer, read_record(checkpoint.path).get("identity")
    return None if name == "bytes" and identity and identity["data"] and not identity["tokenizer"] else name


def resolve_sources(
    experiment: Experiment, output: Path, known: Mapping[str, str]
) -> tuple[Experiment, Resolved]:
    """`known` is what the names meant when the run began. A run's weights become an export in `output`."""
    resolved, source, lora = dict(known), experiment.model.from_, experiment.lora
    adapter, tokenizer = lora.from_ if lora else None, experiment.data.tokenizer
    if source and is_run(source):
        checkpoint = pick(Path(source), None)
        saved = checkpoint.experiment()
        folder = _kept_export(experiment, output, known.get(source)) or _export_folder(checkpoint, output)
        resolved[source] = folder
        if tokenizer == source:
            tokenizer = _tokenizer_of(checkpoint) or source
        if lora and saved.lora and saved.model.from_:
            source, adapter = saved.model.from_, folder
        else:  # an adapter is merged into its base
            source = folder
    elif source and (base := base_of(source)):
        if not lora:
            raise experiment.error(
                "this is an adapter, and the run has no LoRA. To train all weights, merge it with PEFT first.",
                "model.from",
            )
        source, adapter = base, source
    if adapter and adapter not in resolved and not Path(adapter).is_absolute():
        adapter_folder(adapter)  # so that its commit is known

    def fixed(name: str | None) -> str | None:
        return resolved.setdefault(name, at_commit(name)) if name and not Path(name).is_absolute() else name

    experiment = _updated(experiment, "model", from_=fixed(source))
    if lora:
        experiment = _updated(experiment, "lora", from_=fixed(adapter))
    tokenizer = tokenizer if Path(tokenizer).is_absolute() else resolved.get(tokenizer, tokenizer)
    return _updated(experiment, "data", tokenizer=tokenizer), resolved


def resolve_tokenizer(experiment: Experiment, resolved: Resolved) -> tuple[Experiment, Resolved]:
    """Once it has been loaded, so that one which is not needed is not downloaded."""
    name = experiment.data.tokenizer
    if name == "bytes" or (fixed := at_commit(name)) == name:
        return experiment, resolved
    return _updated(experiment, "data", tokenizer=fixed), resolved | {name: fixed}


def check_initial_adapter(experiment: Experiment) -> None:
    """An adapter goes on training in the shape that it has."""
    from primus_core.model.adapter_weights import read_peft

    model, asked = experiment.model, experiment.lora
    if not (asked and asked.from_):
        return
    found = read_peft(adapter_folder(asked.from_), model)[0]
    if (found.shapes(model), found.tokens or ()) != (
        asked.shapes(model),
        asked.tokens or (),
    ) or not math.isclose(found.scale, asked.scale):
        has = found.model_dump(mode="json", include={"rank", "alpha", "targets", "tokens"})
        raise experiment.error(
            f"the adapter to go on from has {json.dumps(has)}. Give it those settings, or for a new adapter on "
            "top of it, merge it and name the result in model.from.",
            *(f"lora.{key}" for key in has if getattr(found, key) != getattr(asked, key)),
            "lora.from",
        )


def export_initial_weights(experiment: Experiment, resolved: Resolved) -> None:
    """The new run keeps a copy, because the other one goes on removing its old checkpoints."""
    from filelock import FileLock

    from primus_core.run.export import export

    used = experiment.model.from_, experiment.lora and experiment.lora.from_
    for source, folder in resolved.items():
        if folder not in used or not is_run(source) or Path(folder).exists():
            continue
        checkpoint = pick(Path(source), _step_in(folder))
        Path(folder).parent.mkdir(parents=True, exist_ok=True)
        with FileLock(Path(folder).with_name(".lock")):  # each node's launcher comes here
            if not Path(folder).exists():
                print(f"Copying the weights of {shown(checkpoint.path)} to {shown(folder)}", flush=True)
                merge = bool(checkpoint.experiment().lora) and folder == experiment.model.from_
                notes = export(checkpoint, Path(folder), tokenizer=False, merge=merge)
                for note in notes if folder == experiment.model.from_ else []:  # an adapter's are for PEFT
                    print(f"note: {note}", flush=True)


def _export_folder(checkpoint: Checkpoint, output: Path) -> str:
    name = checkpoint.run.name
    return str(output / INITIAL / f"{name}-step{checkpoint.step}-{digest(checkpoint)[:8]}")


def _step_in(folder: str) -> int:
    return int(re.findall(r"-step(\d+)-", folder)[-1])


def _kept_export(experiment: Experiment, output: Path, folder: str | None) -> str | None:
    """The other run may have gone further since, but it must not have been replaced."""
    if not folder:
        return None
    try:
        same_step = pick(Path(str(experiment.model.from_)), _step_in(folder))
    except ConfigError:  # it has removed that checkpoint
        same_step = None
    if same_step and not folder.endswith(digest(same_step)[:8]):
        raise experiment.error(
            f"{shown(same_step.path)} has other weights than when this run started from it. Choose a new "
            f"output, or resume with {shown(output / 'experiment.yaml')}.",
            "model.from",
        )
    moved = output / INITIAL / Path(folder).name
    return str(moved) if moved.exists() else folder


def _updated(experiment: Experiment, section: str, **values: Any) -> Experiment:
    return experiment.model_copy(update={section: getattr(experiment, section).model_copy(update=values)})
