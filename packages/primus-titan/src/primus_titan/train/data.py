"""Core's batches as TorchTitan's data loader."""

from collections.abc import Iterator
from itertools import batched, chain, count
from typing import Any

import torch
from torch import Tensor
from torchtitan.components.dataloader import BaseDataLoader

from primus_core.training import Batch, Run

type Inputs = tuple[dict[str, Any], Tensor]


class _Pinned(Tensor):
    """TorchTitan moves each micro-batch with a plain `to`, which would wait for the GPU to finish the last."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def to(self, device: torch.device) -> Tensor:  # type: ignore[override]
        return self.as_subclass(Tensor).to(device, non_blocking=True)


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

    def held_out(self, name: str | None) -> Iterator[Inputs]:
        return self._inputs(self._run.eval_batches(self._replica, name))

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass

    def _inputs(self, batches: Iterator[Batch]) -> Iterator[Inputs]:
        """The trainer reads the labels only to count them."""
        for group in batched(batches, self._joined):
            labels = torch.zeros(sum(batch.count for batch in group), dtype=torch.int8)
            gpu = self._run.plan.machine.device == "gpu"
            yield {"batches": group}, labels.pin_memory().as_subclass(_Pinned) if gpu else labels
