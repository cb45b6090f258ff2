"""The loss and metrics on held-out data. TorchTitan's own validator takes a mean of the batches' means."""

from collections.abc import Callable, Iterator

import torch

from primus_core.training import Run
from primus_titan.model.decoder import Decoder
from primus_titan.model.parallelize import fsdp_units
from primus_titan.train.observer import Sums, means


class Evaluation:
    def __init__(self, run: Run, held_out: Callable[[], Iterator[Sums]]) -> None:
        """`held_out` gives each micro-batch's loss and metrics, on the ranks that hold the head."""
        self._run, self._held_out = run, held_out

    def should_validate(self, step: int) -> bool:
        every, last = self._run.experiment.eval.every, self._run.experiment.train.steps
        return step == last or (every > 0 and step % every == 0)

    @torch.no_grad()
    def validate(self, parts: list[Decoder], step: int) -> None:
        for part in parts:
            part.eval()
        metrics = means(list(self._held_out()))
        for part in parts:
            part.train()
        for unit in fsdp_units(parts):
            unit.reshard()  # which the backward pass would have done
        self._run.evaluated(step, metrics.pop("loss"), metrics)
