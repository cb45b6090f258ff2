"""Which checkpoints are complete, and which one a run starts from.

The engine writes a checkpoint in its own format. It counts once `primus.json` stands inside it.
"""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from primus_core.config.experiment import Experiment
from primus_core.config.keys import flatten
from primus_core.errors import ConfigError
from primus_core.files import shown, write_whole
from primus_core.run.pickles import check_index

FORMAT_VERSION = 1
_MARK = "primus.json"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    samples: int
    """Rows trained on so far, which is the global index of the next one."""

    def experiment(self) -> Experiment:
        """The experiment that saved this checkpoint."""
        return Experiment.from_dict(_read_mark(self.path / _MARK)["experiment"])


def mark_complete(checkpoint: Checkpoint, experiment: dict[str, Any], keep: int) -> None:
    """Record a finished save, and only then remove what it makes unnecessary."""
    mark = {"version": FORMAT_VERSION, "step": checkpoint.step, "samples": checkpoint.samples}
    write_whole(checkpoint.path / _MARK, json.dumps(mark | {"experiment": experiment}, indent=1))
    for old in _complete(checkpoint.path.parent)[:-keep] if keep else []:
        # The mark goes first, so that a half-removed checkpoint is never taken for a whole one.
        (old.path / _MARK).unlink()
        shutil.rmtree(old.path)


def complete_checkpoints(run: Path) -> list[Checkpoint]:
    """Oldest first."""
    return _complete(run / "checkpoints")


def pick(run: Path, step: int | None) -> Checkpoint:
    """The named step or the last one. Raises ConfigError when there is none."""
    found = complete_checkpoints(run)
    if not run.is_dir():
        raise ConfigError(f"there is no folder {shown(run)}")
    if not found:
        raise ConfigError(f"{shown(run)} has no complete checkpoint" + (f" of step {step}" if step else ""))
    if step and step not in (steps := [each.step for each in found]):
        raise ConfigError(
            f"{shown(run)} has no checkpoint of step {step}, only of {', '.join(map(str, steps))}"
        )
    return next(each for each in reversed(found) if step in (None, each.step))


def starting_point(experiment: Experiment, output: Path) -> tuple[Checkpoint | None, list[str]]:
    """The checkpoint to resume from, if any, and what the user should know about that."""
    asked, own = experiment.checkpoint, complete_checkpoints(output)
    if own and (asked.from_ or not asked.step):
        found = own[-1]
    elif asked.from_ or asked.step:
        try:
            found = pick(Path(asked.from_ or output), asked.step)
        except ConfigError as error:
            raise experiment.error(str(error), "checkpoint.step", "checkpoint.from") from error
        if own and found != own[-1]:
            raise experiment.error(
                f"going back to step {found.step} would overwrite the later checkpoints in {shown(output)}. "
                "Train into a new output, with checkpoint.from naming this one.",
                "checkpoint.step",
            )
    else:
        model = experiment.model
        weights = f"the weights of {shown(model.from_)}" if model.from_ else f"{model.init} initial weights"
        note = (
            f"{shown(output / 'checkpoints')} holds no complete checkpoint, so this run starts from {weights}"
        )
        return None, [note] if (output / "checkpoints").exists() else []
    check_index(found.path)
    return found, _compare(found, experiment)


def _compare(checkpoint: Checkpoint, experiment: Experiment) -> list[str]:
    """Refuse a checkpoint of another model or engine, and list the other settings that changed."""
    saved = checkpoint.experiment()
    if saved.backend != experiment.backend:
        raise ConfigError(
            f"{shown(checkpoint.path)} was written by {saved.backend}. To go on with {experiment.backend}, "
            "export it and name the export in model.from, with a new output."
        )
    if changes := _changes({"model": saved.model.architecture()}, {"model": experiment.model.architecture()}):
        raise ConfigError(
            f"{shown(checkpoint.path)} is a checkpoint of another model ({changes}). "
            "Give the settings that it was trained with, or a new output."
        )
    if changes := _changes(_adapter(saved), _adapter(experiment)):
        raise ConfigError(
            f"{shown(checkpoint.path)} does not fit this run's LoRA settings ({changes}). Give those that it was "
            "trained with, or export it (with --merge for an adapter) and name the export in model.from."
        )
    sections = ("model", "data", "train", "lora", "optimizer", "parallel", experiment.backend)
    before, after = (
        {name: each.to_dict().get(name, {}) for name in sections} for each in (saved, experiment)
    )
    changes = _changes(before, after)
    return [f"changed since the checkpoint: {changes}"] if changes else []


def _adapter(experiment: Experiment) -> dict[str, Any]:
    """What decides an adapter's tensors, and the frozen weights under them where those are drawn."""
    if not (lora := experiment.lora):
        return {}
    drawn = {} if experiment.model.from_ else {"train.seed": experiment.train.seed}
    return {"lora.rank": lora.rank, "lora.targets": sorted(set(lora.targets)), **drawn}


def _changes(before: dict[str, Any], after: dict[str, Any]) -> str:
    old, new = ({k: v for k, v in flatten(each).items() if v != {}} for each in (before, after))
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    return ", ".join(f"{key} {json.dumps(old.get(key))} -> {json.dumps(new.get(key))}" for key in changed)


def _complete(folder: Path) -> list[Checkpoint]:
    marks = {path.parent: _read_mark(path) for path in folder.glob(f"*/{_MARK}")}
    found = [Checkpoint(path, mark["step"], mark["samples"]) for path, mark in marks.items()]
    return sorted(found, key=lambda each: each.step)


def _read_mark(path: Path) -> dict[str, Any]:
    try:
        mark: dict[str, Any] = json.loads(path.read_text())
        newer = mark["version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"{shown(path)} is damaged. Remove it to pass over this checkpoint.") from error
    if newer:
        raise ConfigError(f"{shown(path.parent)} was written by a newer Primus. Upgrade primus-core.")
    return mark
