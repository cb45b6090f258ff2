"""`primus eval`."""

import json
import math
import shutil
import sys
import uuid
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

from primus_core.backends.registry import require_backend
from primus_core.cluster.launcher import sized
from primus_core.config.experiment import Experiment
from primus_core.errors import ConfigError
from primus_core.events import iter_events, metrics_of
from primus_core.extras import missing_extra
from primus_core.files import cache_root, shown
from primus_core.inference.held_out import evaluation_of, with_small_batches
from primus_core.inference.source import find_source
from primus_core.launch import train as launch
from primus_core.launch.folder import choose_folder
from primus_core.launch.submit import runs_elsewhere, submit_training
from primus_core.loading.published import fit_preset
from primus_core.terminal import print_table

_FOR_TASKS = ("shots", "limit", "chat", "batch_size", "device")


def evaluate(arguments: Namespace) -> int:
    if arguments.tasks is not None:
        return _tasks(arguments)
    if unused := [name for name in _FOR_TASKS if getattr(arguments, name) is not None]:
        raise ConfigError(
            f"--{unused[0].replace('_', '-')} is for --tasks. The held-out loss takes an experiment's keys, such "
            "as --eval.steps, --train.task sft, --train.micro_batch_size and --launch.device."
        )
    experiment, checkpoint = evaluation_of(
        arguments.source, arguments.step, arguments.file, arguments.overrides, arguments.backend
    )
    experiment = fit_preset(sized(experiment))
    if runs_elsewhere(experiment):  # its log then has the result
        return submit_training(experiment, choose_folder(experiment), dry_run=False)
    experiment = with_small_batches(experiment)
    folder = Path(experiment.output or cache_root() / f"eval-{uuid.uuid4().hex[:12]}")
    results = list[dict[str, Any]]()
    with redirect_stdout(sys.stderr):
        if code := launch.train(
            experiment, require_backend(experiment.backend), folder, [], [results.append]
        ):
            return code
    if results:  # on the first node
        _print_losses(folder, experiment, checkpoint.step if checkpoint else None, as_json=arguments.json)
    if not experiment.output:
        shutil.rmtree(folder)  # only now, because a failure names the logs in it
    return 0


def _print_losses(folder: Path, experiment: Experiment, step: int | None, *, as_json: bool) -> None:
    *_, started, result = iter_events(folder, kinds=("run_started", "eval"))
    values, rows = {"loss": result["loss"], **metrics_of(result)}, []
    for name, total in started["data"]["eval_rows"].items():
        prefix = f"{name}/" * bool(name)
        own = {key.removeprefix(prefix): each for key, each in values.items() if key.startswith(prefix)}
        figures = {key: each for key, each in own.items() if "/" not in key}
        if experiment.objective.loss == "cross_entropy" and figures["loss"] is not None:
            figures["perplexity"] = math.exp(min(figures["loss"], 700))
        read = min(total, experiment.eval.steps * experiment.train.global_batch_size)
        rows.append({"set": name or None, "step": step, "rows": read, "of_rows": total} | figures)
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    names = list(rows[0])[4:]
    table = [
        [
            row["set"] or ("data.eval_files" if experiment.data.eval_files else "data.held_out"),
            f"{row['rows']:,}" + f" of {row['of_rows']:,}" * (row["rows"] < row["of_rows"]),
            *(_number(row.get(name)) for name in names),
        ]
        for row in rows
    ]
    print_table(("data", "rows", *names), table, right=range(1, len(names) + 2))


def _tasks(arguments: Namespace) -> int:
    if missing := missing_extra("eval"):
        raise ConfigError(f"--tasks: {missing}")
    if arguments.file:
        raise ConfigError(f"--tasks run in transformers, which has no use for {shown(arguments.file)}")
    if not (names := [name.strip() for name in arguments.tasks.split(",") if name.strip()]):
        raise ConfigError("--tasks: expected names or YAML files, separated by commas")
    source = find_source(arguments.source, arguments.step, arguments.overrides)

    from primus_core.inference.harness import run_tasks

    with redirect_stdout(sys.stderr):
        scores = run_tasks(
            source,
            names,
            device=arguments.device or "auto",
            batch_size=arguments.batch_size or 8,
            chat=bool(arguments.chat),
            num_fewshot=arguments.shots,
            limit=arguments.limit,
        )
    if arguments.json:
        print(json.dumps(list(map(asdict, scores)), indent=2))
        return 0
    rows = [
        [each.task, each.metric, *map(_number, (each.value, each.stderr, each.shots, each.samples))]
        for each in scores
    ]
    print_table(("task", "metric", "value", "stderr", "shots", "samples"), rows, right=(2, 3, 4, 5))
    return 0


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:,.4f}"
