"""What each `primus` command must have done, beyond exiting with 0."""

import json
import math
import re
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

import yaml
from safetensors import safe_open

from harness.fixtures import Result
from primus_core import load_experiment, read_events

_NUMBER = r"\d[\d,]*\.\d+"


def runs() -> dict[Path, int]:
    """Every run below the working folder, with its number of events."""
    return {path.parent: len(read_events(path.parent)) for path in Path().glob("**/events.jsonl")}


@dataclass
class Done:
    arguments: Namespace
    settings: dict | None
    """Of its experiment, as the page gives them."""
    result: Result
    runs_before: dict[Path, int]

    def prints(self, pattern: str) -> None:
        assert re.search(pattern, self.result.out, re.MULTILINE), f"no {pattern!r} in:\n{self.result.out}"

    def trained(self) -> list[Path]:
        return [run for run, events in runs().items() if events > self.runs_before.get(run, 0)]


def check(done: Done) -> None:
    """A command that has no entry fails, so a new one gets its own."""
    _CHECKS[done.arguments.handler](done)


def _train(done: Done) -> None:
    if done.arguments.dry_run:
        done.prints(r'"world_size": \d|sbatch ')
        assert not done.trained()
        return
    (run,) = done.trained()
    events, first = read_events(run), done.runs_before.get(run, 0)
    earlier = [event["step"] for event in events[:first] if event["kind"] == "step"]
    started, *_ = (event for event in events[first:] if event["kind"] == "run_started")
    steps = [event for event in events[first:] if event["kind"] == "step"]
    assert steps, "it took no step"
    assert [event["step"] for event in steps] == [len(earlier) + at + 1 for at in range(len(steps))]
    assert all(math.isfinite(event["loss"]) for event in steps)
    assert (events[-1]["kind"], events[-1]["status"]) == ("run_ended", "ok")

    asked, plan = done.settings, started["plan"]
    assert plan["backend"] == asked["backend"]
    assert plan["experiment"]["parallel"] == asked["parallel"]
    if asked["checkpoint"]["enabled"] and asked["backend"] != "unigram":  # which saves nothing
        assert [event["step"] for event in events if event["kind"] == "checkpoint"][-1] == steps[-1]["step"]
    if asked["profile"]["start_step"]:
        assert (run / "profile/trace-rank-0.json.gz").exists()


def _export(done: Done) -> None:
    """The manual calls an adapter's folder `adapter`, and expects whole weights in any other."""
    folder = Path(done.arguments.to)
    prefix = "adapter_" * (folder.name == "adapter")
    assert json.loads((folder / f"{prefix}config.json").read_text())
    with safe_open(folder / f"{prefix}model.safetensors", "pt") as tensors:
        assert any(".layers.0." in name for name in list(tensors.keys()))


def _generate(done: Done) -> None:
    if name := done.arguments.prompts:
        asked = [json.loads(line)["prompt"] for line in Path(name).read_text().splitlines()]
        assert re.findall(r"^> (.*)\n.", done.result.out, re.MULTILINE) == asked
    else:
        done.prints(r".")


def _evaluate(done: Done) -> None:
    if done.arguments.json:
        rows = done.result.json()
        assert rows
        assert all(row["rows"] and row["loss"] > 0 for row in rows)
    elif done.arguments.tasks:
        for task in done.arguments.tasks.split(","):
            done.prints(rf"^{task} +acc +{_NUMBER}")
    else:
        for name in (r"data\.\w+", *re.findall(r"eval\.sets\.(\w+)", " ".join(done.arguments.overrides))):
            done.prints(rf"^{name} +\d+ +{_NUMBER}")


def _report(done: Done) -> None:
    page, named = Path(done.arguments.to).read_text(), list(map(Path, done.arguments.runs))
    shown = [run for run in runs() if run in named or run.parent in named]
    assert len(shown) >= len(named)
    assert all(run.name in page for run in shown)
    assert "<svg" in page


def _sweep(done: Done) -> None:
    (folder,) = {run.parent for run in done.trained()}
    results = json.loads((folder / "results.json").read_text())["runs"]
    grid = math.prod(axis.count(",") + 1 for axis in done.arguments.sweep)
    assert len(results) == len(done.trained()) == max(len(done.arguments.files), 1) * grid
    assert all(run["status"] == "ok" and run["tokens_per_second"] > 0 for run in results)


def _convert(done: Done) -> None:
    name = done.arguments.to
    written = load_experiment(yaml.safe_load(Path(name).read_text() if name else done.result.out))
    given = load_experiment(done.arguments.file, done.arguments.overrides)
    for section in ("model", "train", "parallel", "optimizer"):
        assert getattr(written, section) == getattr(given, section)


def _pipeline(done: Done) -> None:
    if done.arguments.json:
        assert len(done.result.json()["ranks"]) == done.arguments.stages
    else:
        done.prints(r"simulated: step time \d")
    if done.arguments.to:
        assert "<rect" in Path(done.arguments.to).read_text()


def _prepare(done: Done) -> None:
    if done.arguments.dry_run:
        done.prints(rf"sbatch .*--array=0-{done.arguments.array - 1}\b")
    else:
        tokens = re.findall(r"\S+\.bin$", done.result.out, re.MULTILINE)
        assert tokens
        assert all(Path(name).expanduser().stat().st_size for name in tokens)


_CHECKS = {
    "train:train": _train,
    "export:export": _export,
    "generate:generate": _generate,
    "evaluate:evaluate": _evaluate,
    "report:report": _report,
    "bench:sweep": _sweep,
    "config:convert": _convert,
    "data:prepare": _prepare,
    "project.pipeline:pipeline": _pipeline,
    "project.memory:memory": lambda done: done.prints(r"^It (fits|does not fit)"),
    "project.performance:performance": lambda done: done.prints(r"^throughput +[1-9]"),
    "project.search:search": lambda done: done.prints(r"^The overrides for the first:\n +\S+="),
    "bench:operations": lambda done: done.prints(rf" {_NUMBER} +[\d.,]+ \S+/s$"),
    "preflight:preflight": lambda done: done.prints(r"^[1-9]\d* passed, \d+ warned, 0 failed"),
    "config:check": lambda done: done.prints(r" is valid: "),
    "explain:explain": lambda done: done.prints(rf"{re.escape(done.arguments.file)}:\d+"),
    "data:show": lambda done: done.prints(r"^--- sample 1: [1-9]"),
    "listings:models": lambda done: done.prints(r"^llama3\.1_8B +8\.03B"),
    "listings:patches": lambda done: done.prints(r"^\w+ +(yes|required) "),
}
