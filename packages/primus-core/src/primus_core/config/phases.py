"""A run with `phases` as a series of plain experiments, each of which resumes from the one before.

Phases count from 1, which is the experiment's own settings.
"""

import itertools
from dataclasses import dataclass, replace
from typing import Any

from primus_core.config.experiment import Experiment
from primus_core.config.schedule import warmup_steps
from primus_core.settings.dotted import nest, with_settings
from primus_core.settings.setting import Setting


@dataclass(frozen=True)
class Span:
    """The steps of one phase that are still to be trained."""

    number: int
    experiment: Experiment
    """It has no phases, ends where this one does, and follows the whole run's learning rate schedule."""
    done: int
    """Steps before it."""
    changes: frozenset[str] = frozenset()
    """The keys that take effect with its first step."""

    @property
    def steps(self) -> int:
        return self.experiment.train.steps - self.done

    @property
    def tokens(self) -> int:
        return self.steps * self.experiment.tokens_per_step


def phase_history(experiment: Experiment, number: int) -> dict[str, list[Setting]]:
    """So that an error about a key is placed at the phase that set it."""
    history = dict(experiment._history)
    for at, phase in enumerate(experiment.phases[: number - 1], 2):
        for (key, value), whole in itertools.product(phase.settings.items(), history.get("phases", [])[-1:]):
            history[key] = [replace(whole, value=value, spelling=f"{key} of phase {at}")]
    return history


def in_phase(experiment: Experiment, number: int) -> Experiment:
    """With the keys of the phases up to this one applied. Raises pydantic's ValidationError."""
    values = experiment.model_dump(by_alias=True, exclude={"phases"})
    for phase in experiment.phases[: number - 1]:
        scaling = values["model"]["rope_scaling"]
        if scaling and phase.settings.get("model.rope_scaling.type", scaling.get("type")) != scaling.get(
            "type"
        ):
            scaling.pop("high_freq_factor", None)  # each type has its own default
        values = _merged(values, nest(phase.settings))
    checked = Experiment.model_validate(values)
    sections = {name: getattr(checked, name) for name in ("data", "train", "parallel", "model", "phases")}
    changed = experiment.model_copy(update=sections)
    changed._history = phase_history(experiment, number)
    return changed


def phase_after(experiment: Experiment, steps: int, tokens: int) -> int:
    """The phase of the step that follows so many."""
    return 1 + len(list(itertools.takewhile(lambda phase: phase.has_begun(steps, tokens), experiment.phases)))


def each_phase(experiment: Experiment) -> list[Experiment]:
    """Of a run that starts afresh. One without phases gives itself."""
    return [span.experiment for span in timeline(experiment)]


def timeline(experiment: Experiment, done: int = 0, tokens: int = 0, last_batch: int = 0) -> list[Span]:
    """What is left after `done` steps and `tokens`, of which the last step had `last_batch`.

    A run that is over gives the phase of its last step.
    """
    if not experiment.phases:
        return [Span(1, experiment, done)]
    train, spans, changes = experiment.train, list[Span](), frozenset[str]()
    for number in itertools.count(phase_after(experiment, done - 1, tokens - last_batch)):
        own = in_phase(experiment, number)
        end = last = _steps_for(train.tokens - tokens, own) + done if train.tokens else train.steps
        if following := next(iter(experiment.phases[number - 1 :]), None):
            last = min(
                end, following.after_steps or _steps_for((following.after_tokens or 0) - tokens, own) + done
            )
        if last > done or last == end:
            spans.append(Span(number, with_settings(own, {"train.steps": last}), done, changes))
            done, tokens, changes = last, tokens + spans[-1].tokens, frozenset()
        if last == end or not following:
            break
        changes |= following.settings.keys()
    if len(spans) > 1 and not experiment.checkpoint.enabled:
        problem = (
            "each phase starts from a checkpoint of the one before. Leave this on, or set phases to null."
        )
        raise experiment.error(problem, "checkpoint.enabled")
    whole = with_settings(experiment, {"train.steps": end})
    return [replace(span, experiment=_on_the_schedule_of(whole, span.experiment)) for span in spans]


def check_timeline(experiment: Experiment, spans: list[Span]) -> None:
    """That of a run which starts afresh."""
    for number, span in enumerate(spans, 1):
        if span.number != number:
            problem = (
                f"phase {number} would have no step, since phase {number + 1} is due by step {span.done}"
            )
            raise experiment.error(f"{problem}. List them in order, at least a step apart.", "phases")
    if len(spans) <= len(experiment.phases):
        last = spans[-1].experiment.train.steps
        experiment._notes.append(f"the run ends at step {last:,}, before phase {len(spans) + 1} would begin")
    lengths = {span.experiment.data.seq_length for span in spans}
    if not experiment.objective.conversations and (odd := [each for each in lengths if max(lengths) % each]):
        problem = f"rows of {odd[0]:,} tokens do not divide the longest, of {max(lengths):,}"
        raise experiment.error(f"{problem}, so text would come twice. Change a data.seq_length.", "phases")


def _steps_for(tokens: int, experiment: Experiment) -> int:
    return max(-(-tokens // experiment.tokens_per_step), 0)


def _on_the_schedule_of(whole: Experiment, part: Experiment) -> Experiment:
    values: dict[str, Any] = {
        "train.tokens": None,
        "optimizer.warmup_ratio": None,
        "optimizer.warmup_steps": warmup_steps(whole),
        "optimizer.decay_steps": whole.optimizer.decay_steps or whole.train.steps,
    }
    if part.train.steps < (whole.profile.start_step or 0) <= whole.train.steps:
        values["profile.start_step"] = None
    return with_settings(part, values)


def _merged(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    inner = {
        name: _merged(values[name], change)
        for name, change in changes.items()
        if isinstance(change, dict) and isinstance(values.get(name), dict)
    }
    return values | changes | inner
