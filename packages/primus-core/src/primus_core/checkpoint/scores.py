"""A run's evaluations as `checkpoint.keep_best` and `eval.patience` judge them. The events are their only record."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from primus_core.checkpoint.store import Checkpoint, complete_checkpoints
from primus_core.config.evaluation import Eval
from primus_core.config.experiment import Experiment
from primus_core.config.outputs import Checkpoints
from primus_core.errors import ConfigError
from primus_core.events import FILE as EVENTS
from primus_core.events import iter_events
from primus_core.files import shown
from primus_core.settings.dotted import flatten

# Keys that give the same weights another score on the same rows.
_CONDITIONS = (
    *("model.rope_theta", "model.rope_scaling.", "data.document_masking", "data.mask_eos", "data.packing"),
    *("dpo.", "kto.", "distill.temperature", "distill.label_weight", "distill.teacher_precision"),
)


@dataclass(frozen=True)
class Scores:
    """A score is `eval.metric`, negated where greater is better, so that the lowest always wins."""

    basis: str = ""
    """Stands for the metric and the rows that it is taken on. Only scores of one basis can be compared."""
    origin: int = 0
    """The step that the run's folder started from. An evaluation there is a baseline, and is not ranked."""
    pending: bool = False
    """Whether an evaluation comes before the first step."""
    saved: dict[int, float] = field(default_factory=dict)
    """By step, for those that have a checkpoint."""
    earlier: tuple[int, ...] = ()
    """The steps that were the best on another basis."""
    best: tuple[int, float] | None = None
    """The step and score that `eval.patience` waits to see beaten."""
    waited: int = 0

    def after(self, step: int, score: float) -> Self:
        """With one more of the evaluations that `eval.every` asks for."""
        if self.best is None or score < self.best[1]:
            return replace(self, best=(step, score), waited=0)
        return replace(self, waited=self.waited + 1)

    def exhausted(self, settings: Eval) -> bool:
        return settings.steps > 0 and 0 < settings.patience <= self.waited


def score_of(values: Mapping[str, Any], settings: Eval) -> float:
    value = values.get(settings.metric)
    # Finite, because a plan is JSON.
    if value is None or not math.isfinite(value):
        return 1e300
    return float(-value if settings.maximized else value)


def best_steps(scores: Mapping[int, float], count: int, among: Iterable[int] | None = None) -> list[int]:
    """Best first. Of equal ones, the earlier wins."""
    steps = scores.keys() if among is None else scores.keys() & set(among)
    return sorted(steps, key=lambda step: (scores[step], step))[:count]


def scores_so_far(
    folder: Path, experiment: Experiment, resume: Checkpoint | None, basis: str
) -> tuple[Scores, list[str]]:
    """Where an attempt starts from, and what the user should know of it."""
    settings, done = experiment.eval, resume.step if resume else 0
    if resume is None or resume.run.resolve() != folder.resolve():
        given = bool(resume or experiment.model.from_ or settings.only)
        return Scores(basis, done, pending=given and settings.steps > 0), []
    if not (settings.patience or experiment.checkpoint.keep_best):
        return Scores(basis), []
    found = [each for each in _evaluations(folder) if each.step <= done]
    complete = [each.step for each in complete_checkpoints(folder)]
    now = _under(basis, experiment.to_dict())
    own, others = _by_basis(found).get(now, {}), [each for each in found if each.basis != now]
    counts = {each.basis: each.keep_best for each in others}
    earlier = [
        step for key, each in _by_basis(others).items() for step in best_steps(each, counts[key], complete)
    ]
    scores = Scores(
        basis,
        # The run was killed between the save and the evaluation of that step.
        pending=settings.is_due(done) and done not in {each.step for each in found},
        saved={step: own[step] for step in complete if step in own},
        earlier=tuple(earlier),
    )
    for step in filter(settings.is_due, own):
        scores = scores.after(step, own[step])
    note = (
        "eval.metric, the rows that are evaluated or a setting of their loss has changed, so later evaluations are "
        "compared only with each other" + ". The best checkpoints so far stay" * bool(earlier)
    )
    return scores, [note] if found and found[-1].basis != now else []


def best_checkpoints(run: Path, count: int = 1) -> list[Checkpoint]:
    """Best first, on the basis of the last evaluation. Raises ConfigError unless there are that many."""
    found = _evaluations(run) if (run / EVENTS).exists() else []
    complete = {each.step: each for each in complete_checkpoints(run)}
    steps = best_steps(_by_basis(found)[found[-1].basis], count, complete) if found else []
    if len(steps) < count:
        raise ConfigError(
            f"{shown(run)} has {len(steps) or 'no'} checkpoint(s) of a step that was evaluated. "
            f"A run keeps its best with eval.every and checkpoint.keep_best: {count}."
        )
    return [complete[step] for step in steps]


@dataclass(frozen=True)
class _Evaluation:
    step: int
    score: float
    basis: str
    keep_best: int


def _evaluations(folder: Path) -> list[_Evaluation]:
    """Without the baseline, and those of steps that a resume did over again."""
    found: list[_Evaluation] = []
    for event in iter_events(folder, kinds=("run_started", "eval")):
        if event["kind"] == "run_started":
            plan = event["plan"]
            done = plan["resume"]["step"] if plan["resume"] else 0
            found = [each for each in found if each.step <= done]
            scores = Scores(**plan.get("scores", {}))
            basis = _under(scores.basis, plan["experiment"])
            settings = Eval.model_validate(plan["experiment"]["eval"])
            keep_best = Checkpoints.model_validate(plan["experiment"]["checkpoint"]).keep_best
        elif event["step"] > scores.origin:
            found.append(_Evaluation(event["step"], score_of(event, settings), basis, keep_best))
    return found


def _under(basis: str, experiment: dict[str, Any]) -> str:
    """With the settings that the score depends on. One that is off equals one that an earlier version lacked."""
    values = {
        key: value for key, value in flatten(experiment).items() if key.startswith(_CONDITIONS) and value
    }
    return json.dumps([basis, values], sort_keys=True)


def _by_basis(evaluations: list[_Evaluation]) -> dict[str, dict[int, float]]:
    grouped: dict[str, dict[int, float]] = {}
    for each in evaluations:
        grouped.setdefault(each.basis, {})[each.step] = each.score
    return grouped
