"""The experts' weight gradients of several micro-batches, summed in one GEMM.

With a few hundred rows an expert, reading and writing its fp32 buffer takes longer than the arithmetic, and the
operands are a fraction of the buffer's size. So they are held, and the buffer is added to once for all of them.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from primus_kernels._experts.hopper import MICRO_BATCHES, Rows, Term

# The projection of memory in primus-core has the same two figures.
_LARGEST_TERM = 1 / 2  # of its buffer. With more rows the arithmetic is the larger part
_BUDGET = 1 / 3  # of all the buffers


@dataclass
class _Batch:
    total: Tensor
    terms: list[Term] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    bytes: int = 0


class ExpertGradBatches:
    """Which micro-batches are summed together follows from the shapes alone, so a step always gives the same bits."""

    def __init__(self, add: Callable[[Tensor, Sequence[Term]], None]) -> None:
        self._add = add
        self._open: dict[int, int] = {}
        """Where each buffer starts, and its bytes."""
        self._batches: dict[tuple[int, int], _Batch] = {}

    def open(self, buffers: Iterable[Tensor]) -> None:
        """From now until `close`, what is added to these, or to runs of their experts, may be held back."""
        for buffer in buffers:
            self._take(buffer)  # what an abandoned step left
            self._open[buffer.data_ptr()] = buffer.nbytes

    def close(self, buffers: Iterable[Tensor]) -> None:
        """Add what was held back. Nothing may read the buffers before this."""
        for buffer in buffers:
            for batch in self._take(buffer):
                self._run(batch)
            self._open.pop(buffer.data_ptr(), None)

    def flush(self) -> None:
        """Add all that is held back, and stay open."""
        while self._batches:
            self._run(self._batches.popitem()[1])

    def hold(self, total: Tensor, term: Term) -> bool:
        """Whether the term was taken. Otherwise the caller adds it."""
        start, size = total.data_ptr(), term.dy.values.nbytes + term.x.values.nbytes
        if not any(0 <= start - first < length for first, length in self._open.items()):
            return False
        if not 0 < size <= _LARGEST_TERM * total.nbytes:
            return False
        key = start, total.nbytes
        batch = self._batches.setdefault(key, _Batch(total))
        # Detached, so that the micro-batch's graph is freed.
        dy, x = (Rows(each.values.detach(), *each[1:]) for each in (term.dy, term.x))
        batch.terms.append(Term(dy, x, term.offsets))
        batch.versions += _versions(batch.terms[-1])
        batch.bytes += size
        if len(batch.terms) == MICRO_BATCHES:
            self._run(self._batches.pop(key))
        # Taking the fullest also spreads the layers' turns over the micro-batches.
        while sum(each.bytes for each in self._batches.values()) > _BUDGET * sum(self._open.values()):
            self._run(self._batches.pop(max(self._batches, key=lambda key: len(self._batches[key].terms))))
        return True

    def _take(self, buffer: Tensor) -> list[_Batch]:
        inside = [key for key in self._batches if 0 <= key[0] - buffer.data_ptr() < buffer.nbytes]
        return [self._batches.pop(key) for key in inside]

    @torch.no_grad()
    def _run(self, batch: _Batch) -> None:
        if [version for term in batch.terms for version in _versions(term)] != batch.versions:
            raise RuntimeError("an operand of a batched expert gradient was overwritten")
        self._add(batch.total, batch.terms)


def _versions(term: Term) -> list[int]:
    return [each._version for each in (*term.dy, *term.x, term.offsets) if each is not None]
