"""`train.epochs` and `train.tokens` in steps."""

import math
from fractions import Fraction

from primus_core.config.experiment import Experiment, Train
from primus_core.data.cursor import START, Cursor
from primus_core.data.prepare import prepared_batches
from primus_core.data.sources import Sources, find_sources
from primus_core.settings.dotted import with_settings


def with_steps(
    experiment: Experiment,
    sources: Sources | None = None,
    done: int = 0,
    start: Cursor = START,
    tokens: int = 0,
) -> Experiment:
    """The `done` steps trained on `tokens`, maybe at another batch size. May tokenize the data to count its rows."""
    train = experiment.train
    if train.tokens:
        steps = step_reaching(train.tokens - tokens, experiment, sources, done, start)
    elif train.epochs:
        batches = prepared_batches(sources or find_sources(experiment), experiment, start)
        left = Fraction(str(train.epochs)) * batches.train_rows - batches.cursor(start.samples).in_mix
        steps = _step_reading(max(math.ceil(left / train.global_batch_size), 0), train, done)
    else:
        return experiment
    return with_settings(experiment, {"train.steps": steps})


def step_reaching(
    tokens: int, experiment: Experiment, sources: Sources | None, done: int, start: Cursor
) -> int:
    """The first step by whose end so many more tokens have been trained on. Padding does not count."""
    if not experiment.objective.conversations:
        return done + max(-(-tokens // experiment.tokens_per_step), 0)
    batches, step = prepared_batches(sources or find_sources(experiment), experiment, start), done
    while tokens > 0:
        step += 1
        tokens -= batches.count_tokens(experiment.train.rows(step, done, start.samples))
    return step


def _step_reading(batches: int, train: Train, done: int) -> int:
    """The last step, when so many batches are left to train on or to skip."""
    last = done + batches
    for skipped in train.skipped:
        if done < skipped.start <= last:
            last = max(last - len(skipped), skipped.start - 1)
    return last
