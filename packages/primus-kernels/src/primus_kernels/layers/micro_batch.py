"""A micro-batch on the device. Where its samples lie is worked out on the host, so no layer waits for the GPU."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from primus_kernels._runtime.dispatch import Impl
from primus_kernels.layers.groups import Group
from primus_kernels.layers.host import Host


class Spans(NamedTuple):
    sizes: list[int]
    offsets: Tensor
    longest: int
    """A bound on the sizes that holds for every micro-batch, so that nothing compiles again."""


class Owners(NamedTuple):
    """For the router, which in fine-tuning takes its balance loss over each sample."""

    of_token: Tensor
    """[sequence, batch], for the tokens that this rank routes."""
    weights: Tensor
    """A sample's share of the batch's count, over the square of its length. 0 for padding."""
    trained: float


class Repeats(NamedTuple):
    """Between the packed row and its distinct tokens, which are neither padding nor copies. -1 is none."""

    distinct: Tensor
    """[distinct, 1]: each one's place."""
    places: Tensor
    """[distinct, 2]: the same, and its copy's."""
    source: Tensor
    """[row, 1]: the distinct token that each place equals."""
    own_source: Tensor
    """The same, without the copies."""
    impl: Impl


class MicroBatch:
    """This context rank's tokens, as [batch, sequence]. Packed rows are joined into one, as the kernels take them."""

    def __init__(self, batch: Any, host: Host) -> None:
        """From primus-core's `Batch`."""
        self._batch, self._host = batch, host
        self.rows, self.packed = len(batch.tokens), batch.segments is not None
        self.tokens, self.targets, self.loss_mask, self.positions = (
            self.on_device(self._own(each))
            for each in (batch.tokens, batch.targets, batch.loss_mask, batch.positions)
        )
        self.trained: Tensor | None = None
        """In fine-tuning, the places that have a loss, among this rank's [sequence, batch]."""
        if batch.padding is not None:
            self.trained = self.on_device(np.flatnonzero(self._own(batch.loss_mask).T))
        # Sums and counts are added up over the context ranks, so whole samples belong to the first.
        self._leads = host.context.rank == 0
        self.count = len(range(host.context.rank, batch.count, host.context.size))
        """This context rank's share."""
        self.per_token = {name: self.on_device(self._own(each)) for name, each in batch.per_token.items()}
        self.per_sample = {
            name: self.on_device(each if self._leads else each[:0]) for name, each in batch.per_sample.items()
        }
        self.carried: dict[Any, Any] = {}
        """What a layer leaves for later ones, apart from the residual stream. A teacher reads the same
        micro-batch, so each key includes its host."""
        self.metrics: dict[str, Tensor] = {}
        """The sum and count of each of the objective's, once its loss has run."""
        self.deepstack: dict[int, Tensor] = {}
        """What the vision tower adds to the input of a layer, by its number."""
        self.encoded_images: tuple[NDArray[np.int64], list[Tensor]] | None = None
        """The numbers and the features of the images that the tower keeps for the MTP layers."""
        self._spans: dict[int | None, Spans] = {}
        self.offsets = self.spans().offsets if self.packed else None

    def shifted(self) -> "MicroBatch":
        """With the tokens and targets of the next MTP layer."""
        shifted = MicroBatch(self._batch.shifted(), self._host)
        shifted.encoded_images, self.encoded_images = self.encoded_images, None
        return shifted

    @property
    def images(self) -> Any:
        return self._batch.images

    def in_stream(self, values: NDArray[Any]) -> NDArray[Any]:
        """From the whole batch's [rows, seq_length] to this rank's [sequence, batch], between two layers."""
        own, tensor = self._own(values), self._host.tensor
        return np.split(own, tensor.size, -1)[tensor.rank].T

    def spans(self, chunk: int | None = None) -> Spans:
        """The packed samples, or their chunks."""
        if chunk not in self._spans:
            starts, owner = self._samples
            if chunk:
                starts = np.flatnonzero((np.arange(len(owner)) - starts[owner]) % chunk == 0)
            offsets = np.append(starts, len(owner)).astype(np.int32)
            row = self._batch.tokens.shape[1]
            self._spans[chunk] = Spans(
                np.diff(offsets).tolist(), self.on_device(offsets), min(chunk or row, row)
            )
        return self._spans[chunk]

    def carry(self, key: Any, value: Any, source: Tensor) -> None:
        """`source` is an input of the layer that made `value`. Once that has its gradient, no layer needs it."""
        self.carried[key], carried = value, self.carried
        if source.requires_grad:
            source.register_hook(lambda grad: carried.__setitem__(key, None))

    def sum_by_sample(self, values: Tensor) -> Tensor:
        """From [batch, sequence] to [samples], in the order of `per_sample`."""
        starts, owner = self._samples
        of_token = self.on_device(self._own(owner.reshape(self.rows, -1)).ravel())
        sums = values.new_zeros(len(starts)).index_add(0, of_token, values.flatten())
        real = np.flatnonzero(np.bincount(owner, self._batch.loss_mask.ravel()) * self._leads)
        return pick(self._host.context.all_gather(sums[None]).sum(0), self.on_device(real))

    @cached_property
    def answer_lengths(self) -> NDArray[np.int64]:
        """Each sample's trained tokens, in the order of `per_sample`."""
        lengths = np.bincount(self._samples[1][self._batch.loss_mask.ravel()])
        return lengths[lengths > 0]

    @cached_property
    def sample_lengths(self) -> Tensor:
        """For each token, one more than the last position of its sample."""
        (starts, owner), positions = self._samples, self._batch.positions
        last = np.maximum.reduceat(positions.reshape(-1, len(owner)).max(0), starts)
        return self.on_device(self._own(last[owner].reshape(self.rows, -1) + 1))

    @cached_property
    def repeats(self) -> Repeats | None:
        """With `Host.shares_prompts`: the tokens with which the second sample of each pair opens as the first does."""
        host, (starts, owner), tokens = self._host, self._samples, self._batch.tokens.ravel()
        dropout = host.hidden_dropout or host.attention_dropout or host.lora_dropout
        if not host.shares_prompts or dropout or host.compiled or host.tensor.size * host.context.size > 1:
            return None
        real, original = ~self._batch.padding.ravel(), np.arange(len(tokens))
        starts, sizes = starts[real[starts]], np.bincount(owner)[real[starts]]
        for (first, second), size in zip(starts.reshape(-1, 2), sizes.reshape(-1, 2).min(1), strict=True):
            same = np.append(tokens[first : first + size] == tokens[second : second + size], False).argmin()
            original[second : second + same] = original[first : first + same]
        copied = original != np.arange(len(tokens))
        if not copied.any():
            return None
        distinct = real & ~copied
        own_source = np.where(distinct, distinct.cumsum() - 1, -1)[:, None]
        copy = np.full_like(original, -1)
        copy[original[copied]] = np.flatnonzero(copied)
        places = np.stack([original, copy], 1)[distinct]
        tables = places[:, :1], places, own_source[original], own_source
        return Repeats._make([*(self.on_device(each.astype(np.int32)) for each in tables), host.impl])

    @cached_property
    def owners(self) -> Owners | None:
        if self._batch.padding is not None:
            owner = self._samples[1]
            trained = np.bincount(owner, self._batch.loss_mask.ravel())
        elif self.packed:  # documents are balanced over their row, as they are without masking
            owner = np.arange(self.rows).repeat(self._batch.tokens.shape[1])
            trained = np.bincount(owner)
        else:
            return None
        if self._batch.group_size:
            trained = (trained > 0) / self._batch.group_size
        routed = self.in_stream(owner.reshape(self.rows, -1))
        weights = (trained / np.bincount(owner) ** 2).astype(np.float32)
        return Owners(self.on_device(routed), self.on_device(weights), float(trained.sum()))

    @cached_property
    def _samples(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Through the rows end to end: where each sample starts, and each token's sample."""
        marks = self._batch.segments if self.packed else self._batch.padding
        marks = np.zeros_like(self._batch.loss_mask) if marks is None else marks
        first = np.diff(marks.astype(np.int32), prepend=-1) != 0
        return np.flatnonzero(first), first.cumsum() - 1

    def _own(self, values: NDArray[Any]) -> NDArray[Any]:
        context = self._host.context
        if self.packed:
            values = values.reshape(*values.shape[:-2], 1, -1)
        if context.size == 1:
            return values
        pieces = np.split(values, 2 * context.size, -1)
        return np.concatenate([pieces[index] for index in context_pieces(context)], -1)

    def on_device(self, values: NDArray[Any]) -> Tensor:
        tensor, device = torch.from_numpy(np.ascontiguousarray(values)), self._host.device
        # From pinned memory the copy is queued, where from pageable memory it would wait for the GPU.
        return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def context_pieces(context: Group) -> tuple[int, int]:
    """A row is cut into two pieces for each context rank. An early one with a late one evens out the causal work."""
    return context.rank, 2 * context.size - 1 - context.rank


def pick(rows: Tensor, places: Tensor) -> Tensor:
    """The rows at these places, none of which comes twice."""
    return _Pick.apply(rows, places)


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
