"""The loss on held-out data. TorchTitan's own validator takes a mean of the batches' means."""

from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor
from torchtitan.components.loss import IGNORE_INDEX

from primus_core.training import Run
from primus_titan.model.decoder import Decoder
from primus_titan.model.parallelize import fsdp_units

if TYPE_CHECKING:
    from primus_titan.train.trainer import PrimusTrainer


class Evaluation:
    def __init__(self, trainer: "PrimusTrainer", run: Run) -> None:
        self._trainer, self._run = trainer, run

    def should_validate(self, step: int) -> bool:
        every, last = self._run.experiment.eval.every, self._run.experiment.train.steps
        return step == last or (every > 0 and step % every == 0)

    @torch.no_grad()
    def validate(self, parts: list[Decoder], step: int) -> None:
        trainer = self._trainer
        trainer.loss_fn.tokens = 1.0
        totals = torch.zeros(2, dtype=torch.float64, device=trainer.device)
        for part in parts:
            part.eval()
        for inputs, labels in trainer.dataloader.held_out():
            on_device = {name: each.to(trainer.device) for name, each in inputs.items()}
            tokens, labels, _, options = trainer.post_dataloading_process(
                on_device, labels.to(trainer.device)
            )
            with trainer.train_context():
                losses = self._losses(tokens, labels, options)
            if losses:
                totals[0] += torch.stack(losses).sum()
                totals[1] += (labels != IGNORE_INDEX).sum()
        for part in parts:
            part.train()
        for unit in fsdp_units(parts):
            unit.reshard()  # which the backward pass would have done
        # Tensor-parallel ranks repeat one another, in the sum and in the count alike.
        dist.all_reduce(totals)
        self._run.evaluated(step, (totals[0] / totals[1]).item())

    def _losses(self, tokens: Tensor, labels: Tensor, options: dict[str, Tensor]) -> list[Tensor]:
        """One for each micro-batch, on the ranks that hold the head."""
        trainer = self._trainer
        if not trainer.parallel_dims.pp_enabled:
            return [trainer.loss_fn(trainer.model_parts[0](tokens, **options), labels)]
        losses: list[Tensor] = []
        ends = {"target": labels, "losses": losses} if trainer.pp_has_last_stage else {}
        first = [tokens] if trainer.pp_has_first_stage else []
        trainer.pp_schedule.eval(*first, **options, **ends, return_outputs=False)
        return losses
