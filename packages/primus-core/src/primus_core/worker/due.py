"""When a run evaluates, saves and stops. Every rank asks the same questions, and gets the same answers."""

import time
from collections.abc import Callable, Collection, Mapping

from primus_core.checkpoint.scores import best_steps, score_of
from primus_core.config.experiment import Experiment
from primus_core.errors import suggest
from primus_core.plan import Plan

type OnAnyRank = Callable[[bool], bool]


class Due:
    def __init__(self, experiment: Experiment, plan: Plan) -> None:
        self._experiment, self.scores, self._total_steps = experiment, plan.scores, plan.total_steps
        self.start = plan.resume.step if plan.resume else 0
        """The steps that are done before the first one."""
        self.stop = experiment.eval.only
        """Whether no further step is to be taken."""
        self._saved_scores = dict(plan.scores.saved)
        self._evaluated = None if plan.scores.pending else self.start
        self._saved = self._timed = self.start
        self.restart_clock()

    def evaluation(self, step: int) -> bool:
        """Ask after each step, and for `start` before the first."""
        settings, ends = self._experiment.eval, (self.start, self._experiment.train.steps)
        return settings.steps > 0 and step != self._evaluated and (step in ends or settings.is_due(step))

    def save(self, step: int, on_any_rank: OnAnyRank, *, stopping: bool = False) -> bool:
        """Ask after each step, and again after its evaluation. It is true once for a step.

        The ranks' clocks differ, so `on_any_rank` is a collective. It runs only under `checkpoint.every_minutes`.
        """
        settings = self._experiment.checkpoint
        if not settings.enabled or step == self._saved:
            return False
        due = (
            stopping
            or self.stop
            or step == self._experiment.train.steps
            or any(every and step % every == 0 for every in (settings.every, settings.keep_every))
            or step in self._saved_scores
        )
        if not due and settings.every_minutes and step != self._timed:
            self._timed = step
            due = on_any_rank(time.monotonic() - self._clock >= 60 * settings.every_minutes)
        if due:
            self._saved = step
            self.restart_clock()
        return due

    def restart_clock(self) -> None:
        self._clock = time.monotonic()

    def note_evaluation(self, step: int, values: Mapping[str, float]) -> None:
        experiment, settings = self._experiment, self._experiment.eval
        self._evaluated, keep_best = step, experiment.checkpoint.keep_best
        if (keep_best or settings.patience) and settings.metric not in values:
            hint = suggest(settings.metric, values) or f" It has: {', '.join(values)}."
            raise experiment.error(f"an evaluation has no {settings.metric!r}.{hint}", "eval.metric")
        if step <= self.scores.origin:
            return
        score = score_of(values, settings)
        if step in best_steps(self._saved_scores | {step: score}, keep_best):
            self._saved_scores[step] = score
        # Not the one that only follows the last step, so that a run which is extended equals an unbroken one.
        if settings.is_due(step):
            self.scores = self.scores.after(step, score)
            self.stop |= self.scores.exhausted(settings) and step < self._total_steps

    def best(self, complete: Collection[int]) -> set[int]:
        """The steps to keep for their scores. One that is still being written displaces none."""
        count = self._experiment.checkpoint.keep_best
        return {*best_steps(self._saved_scores, count, complete), *self.scores.earlier}
