"""Where the samples of a fine-tuning micro-batch lie. Worked out on the host, so that no layer waits for the GPU.

The rows of a packed micro-batch are joined into one, which is the form that the kernels take.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from numpy.typing import NDArray
from torch import Tensor

from primus_core.backend import Model
from primus_core.training import Batch
from primus_megatron.model.context import own_tokens


class Spans(NamedTuple):
    sizes: list[int]
    offsets: Tensor


class Owners(NamedTuple):
    """For the router, which takes its balance loss over each sample."""

    of_token: Tensor
    """[sequence, batch], for the tokens that this rank routes."""
    weights: Tensor
    """A sample's trained tokens over the square of its length. 0 for padding."""
    trained: int


@dataclass
class Samples(PackedSeqParams):
    """Megatron hands this to every layer, also when it recomputes one."""

    spans: Spans | None = None
    """None unless the rows are packed."""
    chunks: Spans | None = None
    """The spans, cut further for chunked attention."""
    owners: Owners | None = None
    trained: Tensor | None = None
    """The places that have a loss, among this rank's [sequence, batch]."""


def offsets_of(samples: Samples | None) -> Tensor | None:
    return samples.spans.offsets if samples and samples.spans else None


def pick(rows: Tensor, places: Tensor) -> Tensor:
    """The rows at these places, none of which comes twice."""
    picked: Tensor = _Pick.apply(rows, places)
    return picked


class _Pick(torch.autograd.Function):
    """`index_select` would add its gradient up with atomics, which are slow in bf16."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        ctx.shape = rows.shape
        return rows.index_select(0, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.new_zeros(ctx.shape).index_copy_(0, ctx.saved_tensors[0], grad), None


def on_device(values: NDArray[Any] | Tensor) -> Tensor:
    # From pinned memory the copy is queued, where from pageable memory it would wait for the GPU.
    return torch.as_tensor(values).pin_memory().to(torch.cuda.current_device(), non_blocking=True)


def locate(batch: Batch, model: Model) -> tuple[Batch, Samples | None]:
    if batch.padding is None or (batch.segments is None and not model.moe):
        return batch, None
    marks = batch.padding if batch.segments is None else batch.segments
    first = np.diff(marks.astype(np.int32), prepend=-1) != 0
    owner, starts = first.cumsum() - 1, np.flatnonzero(first)
    sizes, samples = np.diff(starts, append=first.size), Samples()
    if batch.segments is not None:
        arrays = {
            name: each.reshape(*each.shape[:-2], 1, -1)
            for name, each in vars(batch).items()
            if isinstance(each, np.ndarray)
        }
        batch, samples.spans = replace(batch, **arrays), _spans(starts, first.size)
        if model.window and "chunked" in model.mixers:
            places = np.arange(first.size) - starts[owner]
            samples.chunks = _spans(np.flatnonzero(places % model.window == 0), first.size)
    if model.moe:
        trained = np.bincount(owner, batch.loss_mask.ravel())
        routed = own_tokens(
            torch.from_numpy(owner.reshape(batch.tokens.shape)), parallel_state.get_context_parallel_group()
        )
        tensor = parallel_state.get_tensor_model_parallel_group()
        samples.owners = Owners(
            on_device(routed.chunk(tensor.size(), -1)[tensor.rank()].T.contiguous()),
            on_device((trained / sizes**2).astype(np.float32)),
            int(trained.sum()),
        )
    return batch, samples


def _spans(starts: NDArray[np.int64], tokens: int) -> Spans:
    offsets = np.append(starts, tokens).astype(np.int32)
    return Spans(np.diff(offsets).tolist(), on_device(offsets))
