"""`primus models`, `primus patches` and `primus --version`."""

import json
from argparse import Namespace
from importlib import metadata
from pathlib import Path

from primus_core.backends.registry import require_backend
from primus_core.config.presets import preset_files
from primus_core.loading.assemble import load_preset
from primus_core.loading.load import load_experiment
from primus_core.model.tensors import count_parameters
from primus_core.terminal import count, print_table


def models(arguments: Namespace) -> None:
    found = []
    for name in preset_files(Path.cwd()):
        model = load_preset(name)
        shape = {key: getattr(model, key) for key in ("num_layers", "hidden_size", "num_heads", "vocab_size")}
        found.append(
            {
                "name": name,
                "parameters": count_parameters(model),
                "active_parameters": count_parameters(model, active=True),
                **shape,
            }
        )
    found.sort(key=lambda each: (each["name"].partition("_")[0], each["parameters"]))
    if arguments.json:
        print(json.dumps(found, indent=2))
        return
    rows = [
        [
            each["name"],
            count(each["parameters"]),
            count(each["active_parameters"]),
            *(f"{v:,}" for v in list(each.values())[3:]),
        ]
        for each in found
    ]
    print_table(
        ("name", "parameters", "active", "layers", "width", "heads", "vocabulary"), rows, right=range(1, 7)
    )


def patches(arguments: Namespace) -> None:
    from primus_core.cluster.launcher import sized
    from primus_core.cluster.machine import find_machine
    from primus_core.launch.planning import make_request, patch_decisions
    from primus_core.loading.published import fit_preset

    experiment = sized(load_experiment(arguments.file, arguments.overrides, backend=arguments.backend))
    experiment, backend = fit_preset(experiment), require_backend(experiment.backend)
    request = make_request(experiment, backend, find_machine(experiment), Path("runs"))
    backend.plan(request)  # for its refusals: a run that cannot start applies no patch
    skipped = patch_decisions(backend, request)
    if arguments.json:
        found = [
            {
                "id": patch.id,
                "applies": not skipped[patch.id],
                "skipped_because": skipped[patch.id],
                "required": patch.required,
                "reason": patch.reason,
                "phase": patch.phase,
                "engine": patch.engine,
                "targets": [each.target for each in patch.targets],
            }
            for patch in backend.patches()
        ]
        print(json.dumps(found, indent=2))
        return
    rows = [
        (
            patch.id,
            "no" if skipped[patch.id] else "required" if patch.required else "yes",
            skipped[patch.id] or patch.reason,
        )
        for patch in backend.patches()
    ]
    print_table(("patch", "applies", "why"), rows)


def version(arguments: Namespace) -> None:
    installed = {
        each.name: each.version for each in metadata.distributions() if each.name.startswith("primus-")
    }
    for name in sorted(installed):
        print(name, installed[name])
