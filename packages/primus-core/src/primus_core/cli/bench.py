"""`primus bench`, and `bench gemm`, `attention` and `collectives`."""

import json
import shlex
import statistics
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from primus_core.bench import results as tables
from primus_core.bench import shapes
from primus_core.bench.grid import make_cases, shown_arguments
from primus_core.bench.menu import choose
from primus_core.bench.sweep import run_sweep
from primus_core.cli.parser import parse
from primus_core.cluster.launcher import Launcher, find_launcher, sized
from primus_core.cluster.machine import find_machine
from primus_core.config.layout import lay_out, smallest_world
from primus_core.errors import ConfigError
from primus_core.files import shown
from primus_core.launch.folder import choose_folder
from primus_core.launch.planning import world_size
from primus_core.launch.submit import make_job, runs_elsewhere
from primus_core.loading.load import load_experiment
from primus_core.probes.rates import rate, rate_text
from primus_core.probes.start import measure
from primus_core.report.tables import csv_table, markdown_table
from primus_core.settings.layers import absolute
from primus_core.terminal import print_table


def sweep(arguments: Namespace) -> int:
    if not (arguments.files or arguments.sweep or arguments.overrides):
        if not (sys.stdin.isatty() and sys.stdout.isatty()):
            raise ConfigError(
                "give experiment files, overrides or --sweep. On a terminal, a menu offers them."
            )
        if (words := choose(arguments.program, arguments.backend)) is None:
            return 0
        chosen = parse(["bench", *words], arguments.backend)
        arguments.files, arguments.sweep, arguments.overrides = chosen.files, chosen.sweep, chosen.overrides
    if not 0 <= arguments.tolerance < 1:
        raise ConfigError(f"--tolerance: expected a share such as 0.05, got {arguments.tolerance:g}")
    cases = make_cases(arguments.files, arguments.sweep, arguments.overrides, arguments.backend)
    baseline = tables.read_results(Path(arguments.baseline)) if arguments.baseline else {}
    unmatched = [case.name for case in cases if not (case.name in baseline and baseline[case.name].measured)]
    if arguments.baseline and len(unmatched) == len(cases):
        raise ConfigError(f"--baseline: it measured none of these runs. It has: {'; '.join(baseline)}")
    if arguments.baseline and unmatched:
        print(f"note: the baseline has no figure for: {'; '.join(unmatched)}", file=sys.stderr)
    if arguments.dry_run:
        for case in cases:
            print(
                f"# {case.name}\n"
                + (
                    f"# {case.problem}"
                    if case.problem
                    else f"primus train {shlex.join(shown_arguments(case.arguments))}"
                )
            )
        return 0
    folder = absolute(arguments.output or f"runs/bench-{time.strftime('%Y%m%d-%H%M%S')}", Path.cwd())
    results = run_sweep(
        cases, folder, lambda each: each.against(baseline.get(each.name), arguments.tolerance)
    )
    forms = {"json": tables.as_json, "markdown": tables.as_markdown, "csv": tables.as_csv}
    if form := next((form for name, form in forms.items() if getattr(arguments, name)), None):
        print(form(results))
    else:
        tables.print_results(results)
        print(f"\nThe runs and tables are in {shown(folder)}", flush=True)
    if any(each.status == "interrupted" for each in results):
        print(f"Interrupted. Run the same command with --output {shown(folder)} to go on.", file=sys.stderr)
        return 130
    return int(any(each.status != "ok" for each in results))


def operations(arguments: Namespace) -> int:
    experiment = sized(load_experiment(arguments.file, arguments.overrides, backend=arguments.backend))
    together = arguments.kind == "collectives"
    if runs_elsewhere(experiment):
        if not together and experiment.launch.nodes > 1:
            raise experiment.error("this times one device, so set it to 1", "launch.nodes")
        flags = [f"--{name}" for name in ("json", "markdown", "csv") if getattr(arguments, name)]
        words = ["bench", arguments.kind, *flags]
        return make_job(experiment, choose_folder(experiment), words, attached=True).run()
    machine, launch = find_machine(experiment), experiment.launch
    fp32 = experiment.train.precision == "fp32" or (experiment.train.precision == "auto" and not machine.gpus)
    dtype, launcher, each = "float32" if fp32 else "bfloat16", Launcher(), 1
    if together:
        layout = lay_out(experiment, world_size(experiment, machine))
        named = shapes.collectives(experiment, layout, dtype)
        launcher, each = find_launcher(experiment), layout.world_size // launch.nodes
    else:
        # One device can time a rank's share of a layout of any size.
        layout = lay_out(
            experiment, launch.processes * launch.nodes if launch.processes else smallest_world(experiment)
        )
        named = (
            shapes.gemms(experiment, layout, dtype)
            if arguments.kind == "gemm"
            else shapes.attention(experiment, layout, dtype, bool(machine.gpus))
        )
    ranks = measure(experiment, machine, launcher, each, [probe for _, _, probe in named])
    found = [_timed(*entry, [rank["timings"][index] for rank in ranks]) for index, entry in enumerate(named)]
    if launcher.index == 0:
        _print_operations(
            arguments, found, {"model": experiment.model.name, "device": machine.name, "dtype": dtype}
        )
    return int(all(each["error"] for each in found))


def _timed(name: str, shape: str, probe: dict[str, Any], timings: list[dict[str, Any]]) -> dict[str, Any]:
    error = next((each["error"] for each in timings if "error" in each), None)
    # Training waits for the slowest rank.
    seconds = None if error else max(statistics.median(each["seconds"]) for each in timings)
    value, unit = rate(probe, seconds or 1)
    return {
        "name": name,
        "shape": shape,
        "seconds": seconds,
        "rate": seconds and value,
        "unit": unit,
        "error": error,
    }


def _print_operations(arguments: Namespace, found: list[dict[str, Any]], about: dict[str, str]) -> None:
    if arguments.json:
        print(json.dumps({"version": 1, **about, "operations": found}, indent=2))
        return
    if arguments.csv:
        print(csv_table([*about, *found[0]], [[*about.values(), *each.values()] for each in found]))
        return
    header = ("operation", "shape", "ms", "rate")
    rows = [
        (each["name"], each["shape"], "-", each["error"])
        if each["error"]
        else (
            each["name"],
            each["shape"],
            f"{each['seconds'] * 1000:.3f}",
            rate_text(each["rate"], each["unit"]),
        )
        for each in found
    ]
    print("{model} on {device}, in {dtype}\n".format(**about))
    if arguments.markdown:
        print(markdown_table(header, rows, right=(2, 3)))
    else:
        print_table(header, rows, right=(2, 3))
