"""Choosing a sweep by hand, for `primus bench` with no arguments."""

import shlex
from pathlib import Path

from primus_core.bench.grid import make_cases
from primus_core.config.presets import preset_files
from primus_core.errors import ConfigError
from primus_core.files import shown
from primus_core.loading.load import load_experiment
from primus_core.loading.writer import masked, to_short_yaml
from primus_core.model.tensors import count_parameters
from primus_core.terminal import count


def choose(program: str, backend: str | None) -> list[str] | None:
    """The arguments of `bench`, or None when the user leaves."""
    files = [shown(path) for path in _experiment_files()]
    choices = files or sorted(preset_files(Path.cwd()))
    print("Experiment files:" if files else "There is no experiment file here or in examples/. The presets:")
    for number, name in enumerate(choices, 1):
        print(f"{number:>4}  {name}")
    try:
        while (
            answer := input("Numbers to run, p NUMBER to preview, or nothing to leave: ")
            .replace(",", " ")
            .split()
        ):
            preview = answer[0] == "p"
            numbers = answer[preview:]
            if not numbers or not all(each.isdecimal() and 0 < int(each) <= len(choices) for each in numbers):
                print(f"Expected numbers from 1 to {len(choices)}.")
                continue
            picked = [choices[int(each) - 1] for each in numbers]
            try:
                if preview:
                    print("\n".join(_preview(name, bool(files), backend) for name in picked))
                    continue
                words = _with_overrides(picked if files else [], [] if files else picked, backend)
            except (ConfigError, ValueError) as error:  # the second is shlex's, for an open quote
                print(f"error: {error}")
                continue
            if input(f"Run `{program} bench {shlex.join(words)}`? [Y/n] ").strip().lower() in (
                "",
                "y",
                "yes",
            ):
                return words
    except EOFError:
        print()
    return None


def _with_overrides(files: list[str], presets: list[str], backend: str | None) -> list[str]:
    settings = shlex.split(input("Overrides, such as train.steps=30, or train.precision=bf16,fp8 to sweep: "))
    if bare := [each for each in settings if "=" not in each]:
        raise ConfigError(f"expected KEY=VALUE, got {bare[0]!r}")
    sweeps = [f"model={','.join(presets)}"] * bool(presets) + [each for each in settings if "," in each]
    overrides = [each for each in settings if "," not in each]
    make_cases(files, sweeps, overrides, backend)
    return [*files, *overrides, *(word for each in sweeps for word in ("--sweep", each))]


def _preview(name: str, is_file: bool, backend: str | None) -> str:
    experiment = load_experiment(
        name if is_file else None, [] if is_file else [f"model={name}"], backend=backend
    )
    model, train = experiment.model, experiment.train
    text = Path(name).read_text(errors="replace") if is_file else ""
    if masked(experiment) != experiment.to_dict():  # the file holds private values
        text = to_short_yaml(experiment, Path.cwd())
    return text + (
        f"# {model.name} ({count(count_parameters(model))} parameters) on {experiment.backend}, "
        f"{train.global_batch_size} rows of {experiment.data.seq_length} tokens a step"
    )


def _experiment_files() -> list[Path]:
    paths = [*sorted(Path.cwd().glob("*.yaml")), *sorted(Path.cwd().glob("examples/**/*.yaml"))]
    starts = ("model:", "extends:", "modules:")
    return [
        p for p in paths if any(line.startswith(starts) for line in p.read_text(errors="replace").split("\n"))
    ]
