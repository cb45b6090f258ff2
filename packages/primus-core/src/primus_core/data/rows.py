"""Tokens laid out in rows: a stream that is cut anywhere, or samples that stay whole."""

import bisect
import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from primus_core.data.batch import Sample
from primus_core.data.packing import pack
from primus_core.data.samples import StoredSamples
from primus_core.data.shards import TokenSpan

_ROWS_AT_ONCE = 2**16


class Stream:
    """Token files end to end, cut into rows that overlap by the one token that targets are shifted by."""

    def __init__(self, parts: Sequence[TokenSpan], length: int, vocab_size: int, *, documents: bool) -> None:
        """With `documents`, a row has a sample for each document in it."""
        self._span, self._documents = TokenSpan.joined(parts), documents
        self._length, self._vocab_size = length, vocab_size
        self.tokens = len(self._span)
        self.training_rows = max(self.tokens - 1, 0) // length
        self.rows = math.ceil(max(self.tokens - 1, 0) / length)

    def row(self, index: int) -> list[Sample]:
        span = self._span[index * self._length : (index + 1) * self._length + 1]
        row = span.read(self._vocab_size)
        if not self._documents:
            return [Sample.whole(row)]
        # A document's last target is the token that follows it in the row, as without masking.
        cuts = [*span[:-1].document_starts(), len(row) - 1]
        return [Sample.whole(row[begin : stop + 1]) for begin, stop in itertools.pairwise(cuts)]

    @property
    def most_samples(self) -> int:
        """Reads the whole of every index."""
        most, stretch = 0, self._length * _ROWS_AT_ONCE
        for first in range(0, self.tokens, stretch):
            starts = self._span[first : first + stretch].document_starts()
            most = max(most, np.bincount(starts[starts % self._length > 0] // self._length).max(initial=0))
        return int(most) + 1


class SampleRows:
    """Spans of stored samples, packed or one group to a row. A sample's last token is a target, and takes no place."""

    def __init__(
        self, parts: Sequence[tuple[StoredSamples, range]], length: int, group_size: int, *, packing: bool
    ) -> None:
        self._parts = parts
        self._starts = [0, *itertools.accumulate(len(span) for _, span in parts)]
        self.lengths = np.concatenate([stored.lengths[span.start : span.stop] for stored, span in parts]) - 1
        groups = self.lengths.reshape(-1, group_size).sum(1)
        homes = (pack(groups, length) if packing else np.arange(len(groups))).repeat(group_size)
        self._members = np.argsort(homes, kind="stable")
        self._bounds = np.concatenate([[0], np.bincount(homes).cumsum()])
        self.tokens = int(self.lengths.sum())
        self.rows = self.training_rows = len(self._bounds) - 1
        self.most_samples = int(np.diff(self._bounds).max(initial=0))

    def row(self, index: int) -> list[Sample]:
        return [self.sample(each) for each in self._members_of(index)]

    def filled(self, index: int) -> int:
        return int(self.lengths[self._members_of(index)].sum())

    def sample(self, index: int) -> Sample:
        part = bisect.bisect_right(self._starts, index) - 1
        stored, span = self._parts[part]
        return stored[span[index - self._starts[part]]]

    def _members_of(self, row: int) -> NDArray[np.int64]:
        return self._members[self._bounds[row] : self._bounds[row + 1]]
