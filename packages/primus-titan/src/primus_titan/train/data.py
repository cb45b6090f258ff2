"""Core's batches as TorchTitan's data loader."""

from collections.abc import Iterator
from itertools import batched, chain, count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.components.loss import IGNORE_INDEX

from primus_core.training import Batch, Run

type Inputs = tuple[dict[str, Tensor], Tensor]


class Loader(BaseDataLoader):
    """It has no state to save: a step's rows follow from its number."""

    def __init__(self, run: Run, dp_rank: int, job_config: Any, **unused: Any) -> None:
        self._run, self._replica = run, dp_rank
        self._joined = job_config.training.local_batch_size // run.plan.layout.micro_batch_size

    def __iter__(self) -> Iterator[Inputs]:
        resume = self._run.plan.resume
        steps = count(resume.step + 1 if resume else 1)
        return self._inputs(
            chain.from_iterable(self._run.train_batches(step, self._replica) for step in steps)
        )

    def held_out(self) -> Iterator[Inputs]:
        return self._inputs(self._run.eval_batches(self._replica))

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass

    def _inputs(self, batches: Iterator[Batch]) -> Iterator[Inputs]:
        for group in batched(batches, self._joined):
            inputs = {"input": torch.from_numpy(np.concatenate([batch.tokens for batch in group]))}
            if group[0].segments is not None:
                inputs["positions"] = torch.from_numpy(np.concatenate([batch.positions for batch in group]))
            labels = np.concatenate(
                [np.where(batch.loss_mask, batch.targets, IGNORE_INDEX) for batch in group]
            )
            yield inputs, torch.from_numpy(labels)
