"""Core's batches into Megatron's forward step."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.core.utils import make_viewless_tensor
from numpy.typing import NDArray
from torch import Tensor

from primus_core.backend import Model
from primus_core.training import Batch
from primus_megatron.model.context import own_tokens
from primus_megatron.model.samples import locate, on_device

LOSS = "lm loss"


def iterators(batches: Callable[[int], Iterator[Batch]], stages: int) -> Any:
    """What Megatron takes for data: an iterator, or one for each virtual stage."""
    each = [RerunDataIterator(batches(parallel_state.get_data_parallel_rank())) for _ in range(stages)]
    return each if stages > 1 else each[0]


class ForwardStep:
    def __init__(self, loss: Callable[..., Tensor], model: Model) -> None:
        self._loss, self._model = loss, model

    def __call__(self, batches: Iterator[Batch], model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
        given = next(batches)
        batch, samples = locate(given, self._model)
        own_mask = _own(batch.loss_mask)
        mask = on_device(own_mask)
        trained = None if batch.padding is None else on_device(own_mask.T.flatten().nonzero().flatten())
        if samples and trained is not None and len(trained):
            samples.trained = trained
        output = model(
            on_device(_own(batch.tokens)),
            on_device(_own(batch.positions)),
            None,
            labels=on_device(_own(batch.targets)),
            loss_mask=mask,
            packed_seq_params=samples,
            output_processor=partial(self._loss, trained=trained),
            output_processor_context=self._model.vocab_size,
        )
        if output.ndim and batch.segments is not None:
            # Between stages Megatron expects the rows apart. The next stage joins them in the same way.
            apart = output.view(-1, len(given.tokens), output.size(-1))
            output = make_viewless_tensor(apart, requires_grad=apart.requires_grad, keep_graph=True)

        def summed(total: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
            count = mask.sum(dtype=torch.int32)
            return total, count, {LOSS: torch.stack([total.detach(), count])}

        return output, summed


def _own(values: NDArray[Any]) -> Tensor:
    return own_tokens(torch.from_numpy(values), parallel_state.get_context_parallel_group())
