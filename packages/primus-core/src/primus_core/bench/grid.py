"""From files and `--sweep` flags to the runs of a sweep."""

import hashlib
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from primus_core.config.experiment import Experiment
from primus_core.errors import ConfigError
from primus_core.loading.load import load_experiment
from primus_core.loading.writer import masked, shown_setting
from primus_core.settings.setting import canonical

# Stronger than the files, which describe long runs, and weaker than the command line.
_TIMING = ("train.steps=20", "eval.steps=0", "checkpoint.enabled=false", "launch.slurm.wait=true")


@dataclass(frozen=True)
class Case:
    name: str
    arguments: list[str]
    """For `primus train`."""
    fingerprint: str | None
    """Of the resolved experiment, so that a resumed sweep notices an edit."""
    problem: str | None = None


def make_cases(
    files: Sequence[str], sweeps: Sequence[str], overrides: Sequence[str], backend: str | None
) -> list[Case]:
    """A combination that cannot load is a result. A file or a value that never loads is a mistake."""
    axes = [_axis(text) for text in sweeps]
    keys = [canonical(axis[0].partition("=")[0]) for axis in axes]
    if twice := next((key for key in keys if keys.count(key) > 1), None):
        raise ConfigError(f"--sweep: {twice} is given twice")
    if "output" in keys or any(each.startswith("output=") for each in overrides):
        raise ConfigError("each run gets a folder of its own. --output names the folder that holds them.")
    titles: dict[str | None, str] = dict(zip(files, _titles(files), strict=True)) if files else {None: ""}
    labels = {each: _label(each, number) for axis in axes for number, each in enumerate(axis, 1)}
    grid = {
        (file, *settings): _case(
            titles[file], file, {each: labels[each] for each in settings if each}, overrides, backend
        )
        for file, *settings in itertools.product(titles, *axes)
    }
    for part in (*titles, *itertools.chain(*axes)):
        problems = [case.problem for parts, case in grid.items() if part in parts]
        if all(problems):
            raise ConfigError(problems[0])
    return list(grid.values())


def _case(
    title: str,
    file: str | None,
    swept: dict[str, str],
    overrides: Sequence[str],
    backend: str | None,
) -> Case:
    """`swept` maps each setting to its label."""
    name = " ".join(filter(None, [title, *swept.values()]))
    # With their dashes, so that none is taken for the value of a bare flag before it.
    flags = [*_TIMING, *overrides, *(f"--{each}" for each in swept)]
    try:
        experiment = load_experiment(file, flags, backend=backend)
    except ConfigError as error:
        return Case(name, [], None, str(error))
    if experiment.train.steps <= experiment.log.skip_steps:
        problem = f"nothing is left to time after log.skip_steps ({experiment.log.skip_steps})"
        return Case(name, [], None, str(experiment.error(problem, "train.steps")))
    arguments = [*([str(Path(file).absolute())] if file else []), *flags, f"--backend={experiment.backend}"]
    return Case(name or experiment.model.name, arguments, _fingerprint(experiment))


def _fingerprint(experiment: Experiment) -> str:
    shown, whole = (
        json.dumps(values | {"output": None}, sort_keys=True).encode()
        for values in (masked(experiment), experiment.to_dict())
    )
    if shown == whole:
        return hashlib.sha256(whole).hexdigest()[:16]
    # A password hash, so that the results are no quick way to test guesses at a private value.
    return hashlib.scrypt(whole, salt=shown, n=2**14, r=8, p=1, dklen=8).hex()


def _label(setting: str, number: int) -> str:
    """A private value goes by its place in the list."""
    key, _, value = setting.partition("=")
    return setting if shown_setting(key, value) == value else f"{key}=#{number}"


def shown_arguments(arguments: Sequence[str]) -> Iterator[str]:
    for before, word in itertools.pairwise(["", *arguments]):
        if before.startswith("--") and "=" not in before and not word.startswith("--"):
            yield shown_setting(before.lstrip("-"), word)
        else:
            key, equals, value = word.partition("=")
            yield key + equals + (value and shown_setting(key.lstrip("-"), value))


def _axis(text: str) -> list[str]:
    """`key=a,b` as `key=a` and `key=b`. Commas inside brackets belong to a value."""
    key, _, rest = text.partition("=")
    values, depth = [""], 0
    for character in rest:
        depth += (character in "[{") - (character in "]}")
        if character == "," and not depth:
            values.append("")
        else:
            values[-1] += character
    if not key.strip("-") or not all(values):
        raise ConfigError(f"--sweep: expected KEY=VALUE,VALUE..., got {text!r}")
    return [f"{key.lstrip('-')}={value}" for value in dict.fromkeys(values)]


def _titles(files: Sequence[str]) -> list[str]:
    stems = [Path(file).stem for file in files]
    return stems if len(set(stems)) == len(stems) else [os.path.relpath(file) for file in files]
