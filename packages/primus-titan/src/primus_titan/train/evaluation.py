"""The loss and metrics on held-out data. TorchTitan's own validator takes a mean of the batches' means."""

from collections.abc import Callable, Iterator

import torch

from primus_core.training import Run
from primus_titan.model.decoder import Decoder
from primus_titan.model.parallelize import fsdp_units
from primus_titan.train.observer import Sums, means


class Evaluation:
    def __init__(
        self, run: Run, held_out: Callable[[str | None], Iterator[Sums]], save: Callable[[int], None]
    ) -> None:
        """`held_out` gives each micro-batch's loss and metrics, on the ranks that hold the head."""
        self._run, self._held_out, self._save = run, held_out, save

    def should_validate(self, step: int) -> bool:
        return self._run.due.evaluation(step)

    @torch.no_grad()
    def validate(self, parts: list[Decoder], step: int) -> None:
        for part in parts:
            part.eval()
        self._run.evaluate(step, lambda name: means(list(self._held_out(name))))
        for part in parts:
            part.train()
        for unit in fsdp_units(parts):
            unit.reshard()  # which the backward pass would have done
        self._save(step)  # the evaluation may have made it the best step, or the last
