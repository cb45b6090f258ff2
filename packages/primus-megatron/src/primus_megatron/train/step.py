"""Core's batches into Megatron's forward step."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.rerun_state_machine import RerunDataIterator
from numpy.typing import NDArray
from torch import Tensor

from primus_core.training import Batch
from primus_megatron.model.context import own_tokens

LOSS = "lm loss"


def iterators(batches: Callable[[int], Iterator[Batch]], stages: int) -> Any:
    """What Megatron takes for data: an iterator, or one for each virtual stage."""
    each = [RerunDataIterator(batches(parallel_state.get_data_parallel_rank())) for _ in range(stages)]
    return each if stages > 1 else each[0]


class ForwardStep:
    def __init__(self, loss: Callable[..., Tensor], vocab_size: int) -> None:
        self._loss, self._vocab_size = loss, vocab_size

    def __call__(self, batches: Iterator[Batch], model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
        batch = next(batches)
        mask = _on_device(batch.loss_mask)
        output = model(
            _on_device(batch.tokens),
            _on_device(batch.positions),
            None,
            labels=_on_device(batch.targets),
            loss_mask=mask,
            output_processor=self._loss,
            output_processor_context=self._vocab_size,
        )

        def summed(total: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
            count = mask.sum(dtype=torch.int32)
            return total, count, {LOSS: torch.stack([total.detach(), count])}

        return output, summed


def _on_device(values: NDArray[Any]) -> Tensor:
    tensor = own_tokens(torch.from_numpy(values), parallel_state.get_context_parallel_group())
    # From pinned memory the copy is queued, where from pageable memory it would wait for the GPU.
    return tensor.pin_memory().to(torch.cuda.current_device(), non_blocking=True)
