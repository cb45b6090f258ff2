"""Writes families.md by asking each backend to plan each preset: `uv run --all-packages docs/make_families.py`."""

import tempfile
from pathlib import Path

import transformers

from primus_core import ConfigError, load_experiment
from primus_core.backends.registry import require_backend
from primus_core.cluster.machine import find_machine
from primus_core.config.presets import preset_files
from primus_core.launch.planning import make_request
from primus_core.loading.assemble import load_preset
from primus_core.model.families import FAMILIES
from primus_core.model.huggingface import to_config

BACKENDS = {"megatron": "Megatron", "titan": "TorchTitan", "maxtext": "MaxText"}


def trains(model, backend):
    experiment = load_experiment(None, [model, "launch.device=cpu", "data.mock=true"], backend=backend)
    engine = require_backend(backend)
    try:
        engine.plan(make_request(experiment, engine, find_machine(experiment), Path("runs")))
    except ConfigError as error:
        if "model." not in str(error):
            raise
        return "no"
    return "yes"


def exported_as(preset):
    try:
        return f"`{to_config(load_preset(preset))['model_type']}`"
    except ConfigError:
        return "no export"


def support(model):
    return tuple(trains(model, each) for each in BACKENDS)


def support_of_type(model_type):
    """With transformers' default settings."""
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoConfig.for_model(model_type).save_pretrained(folder)
        return support(f"model.from={folder}")


def page():
    rows = {}
    for preset in sorted(preset_files(Path(__file__).parent)):
        rows.setdefault((exported_as(preset), *support(f"model={preset}")), []).append(f"`{preset}`")
    types = sorted(name for family in FAMILIES.values() for name in (family.model_type, *family.other_types))
    listed = {kind.strip("`") for kind, *_ in rows}
    for kind in set(types) & set(transformers.CONFIG_MAPPING) - listed:
        rows[f"`{kind}`", *support_of_type(kind)] = ["none"]
    lines = [
        "# Families by backend",
        "",
        "Generated from the code by `docs/make_families.py`. [Models](models.md) has the notes.",
    ]
    lines += [
        "",
        f"`model.from` reads these values of `model_type`: {', '.join(f'`{each}`' for each in types)}.",
    ]
    lines += [
        "",
        "A preset stands under the type that it is exported as. A run from `model.from` keeps its source's type.",
    ]
    lines += ["", f"| Type | Presets | {' | '.join(BACKENDS.values())} |", "|---" * (2 + len(BACKENDS)) + "|"]
    lines += [
        f"| {kind} | {', '.join(presets)} | {' | '.join(rest)} |"
        for (kind, *rest), presets in sorted(rows.items())
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("families.md").write_text(page())
