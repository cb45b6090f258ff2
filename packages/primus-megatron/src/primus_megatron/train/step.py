"""Core's batches into Megatron's forward step."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.core.utils import make_viewless_tensor, unwrap_model
from torch import Tensor

from primus_core.backend import Experiment
from primus_core.training import Batch
from primus_kernels.layers.micro_batch import MicroBatch
from primus_megatron.model.layer import WithMicroBatch

LOSS = "lm loss"


def iterators(batches: Callable[[int], Iterator[Batch]], stages: int) -> Any:
    """What Megatron takes for data: an iterator, or one for each virtual stage."""
    each = [RerunDataIterator(batches(parallel_state.get_data_parallel_rank())) for _ in range(stages)]
    return each if stages > 1 else each[0]


class ForwardStep:
    def __init__(self, loss: Callable[..., Tensor], experiment: Experiment) -> None:
        self._loss, self._experiment = loss, experiment

    def __call__(self, batches: Iterator[Batch], model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
        host = unwrap_model(model).host
        batch = MicroBatch(next(batches), host)
        output = model(
            batch.tokens,
            batch.positions,
            None,
            labels=batch.targets,
            loss_mask=batch.loss_mask,
            packed_seq_params=None
            if self._experiment.train.kernels == "stock"
            else WithMicroBatch(batch=batch),
            output_processor=partial(self._loss, trained=batch.trained, impl=host.impl),
            output_processor_context=self._experiment.model.vocab_size,
        )
        if output.ndim and batch.packed:
            # Between stages Megatron expects the rows apart. The next stage joins them in the same way.
            apart = output.view(-1, batch.rows, output.size(-1))
            output = make_viewless_tensor(apart, requires_grad=apart.requires_grad, keep_graph=True)

        def summed(total: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
            count = batch.loss_mask.sum(dtype=torch.int32)
            return total, count, {LOSS: torch.stack([total.detach(), count])}

        return output, summed
