"""The loss on held-out data. TorchTitan's own validator takes a mean of the batches' means."""

from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from primus_core.training import Run
from primus_titan.model.decoder import Decoder
from primus_titan.model.parallelize import fsdp_units


class Evaluation:
    def __init__(self, run: Run, held_out: Callable[[], Iterator[tuple[Tensor, Tensor]]]) -> None:
        """`held_out` gives each micro-batch's summed loss and count, on the ranks that hold the head."""
        self._run, self._held_out = run, held_out

    def should_validate(self, step: int) -> bool:
        every, last = self._run.experiment.eval.every, self._run.experiment.train.steps
        return step == last or (every > 0 and step % every == 0)

    @torch.no_grad()
    def validate(self, parts: list[Decoder], step: int) -> None:
        totals = torch.zeros(2, dtype=torch.float64, device=parts[0].host.device)
        for part in parts:
            part.eval()
        for loss, count in self._held_out():
            totals += torch.stack([loss.double(), count])
        for part in parts:
            part.train()
        for unit in fsdp_units(parts):
            unit.reshard()  # which the backward pass would have done
        # Tensor-parallel ranks repeat one another, in the sum and in the count alike.
        dist.all_reduce(totals)
        self._run.evaluated(step, (totals[0] / totals[1]).item())
