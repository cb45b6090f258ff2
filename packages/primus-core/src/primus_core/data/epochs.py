"""`train.epochs` in steps."""

import math
from fractions import Fraction

from primus_core.config.experiment import Experiment
from primus_core.data.cursor import START, Cursor
from primus_core.data.prepare import prepared_batches
from primus_core.data.sources import Sources, find_sources


def with_steps(
    experiment: Experiment, sources: Sources | None = None, done: int = 0, start: Cursor = START
) -> Experiment:
    """Tokenizes the data to count its rows. The `done` steps may have had another batch size."""
    train = experiment.train
    if not train.epochs:
        return experiment
    batches = prepared_batches(sources or find_sources(experiment), experiment, start)
    left = Fraction(str(train.epochs)) * batches.train_rows - batches.cursor(start.samples).in_mix
    steps = done + max(math.ceil(left / train.global_batch_size), 0)
    return experiment.model_copy(update={"train": train.model_copy(update={"steps": steps})})
