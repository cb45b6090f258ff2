"""Tokens laid out in rows: a stream that is cut anywhere, or samples that stay whole."""

import bisect
import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from primus_core.data.batch import Sample
from primus_core.data.documents import DocumentIndex
from primus_core.data.indexed import read_tokens
from primus_core.data.packing import pack
from primus_core.data.samples import StoredSamples
from primus_core.errors import ConfigError
from primus_core.files import shown

_ROWS_AT_ONCE = 2**16


class Stream:
    """Token files end to end, cut into rows that overlap by the one token that targets are shifted by."""

    def __init__(
        self, parts: Sequence[tuple[str, range]], length: int, vocab_size: int, *, documents: bool
    ) -> None:
        """With `documents`, a row has a sample for each document in it."""
        self._parts = [(name, read_tokens(name)[span.start : span.stop]) for name, span in parts]
        self._length, self._vocab_size = length, vocab_size
        self._indices = [(DocumentIndex(name), span) for name, span in parts] if documents else []
        self._starts = [0, *itertools.accumulate(len(tokens) for _, tokens in parts)]
        self.tokens = self._starts[-1]
        self.training_rows = max(self.tokens - 1, 0) // length
        self.rows = math.ceil(max(self.tokens - 1, 0) / length)

    def row(self, index: int) -> list[Sample]:
        start = index * self._length
        end = min(start + self._length + 1, self.tokens)
        pieces = []
        while start < end:
            part = bisect.bisect_right(self._starts, start) - 1
            name, tokens = self._parts[part]
            piece = np.asarray(tokens[start - self._starts[part] : end - self._starts[part]], np.int64)
            if (bad := piece[(piece < 0) | (piece >= self._vocab_size)]).size:
                raise ConfigError(
                    f"{shown(name)}.bin holds the token {bad[0]}, and model.vocab_size is {self._vocab_size}. "
                    "Was it written with another tokenizer?"
                )
            pieces.append(piece)
            start += len(piece)
        row, first = np.concatenate(pieces), index * self._length
        if not self._indices:
            return [Sample.whole(row)]
        # A document's last target is the token that follows it in the row, as without masking.
        cuts = [0, *self._document_starts(first + 1, end - 1) - first, len(row) - 1]
        return [Sample.whole(row[begin : stop + 1]) for begin, stop in itertools.pairwise(cuts)]

    @property
    def most_samples(self) -> int:
        """Reads the whole of every index."""
        most, stretch = 0, self._length * _ROWS_AT_ONCE
        for first in range(0, self.tokens, stretch):
            starts = self._document_starts(first, min(first + stretch, self.tokens)) - first
            most = max(most, np.bincount(starts[starts % self._length > 0] // self._length).max(initial=0))
        return int(most) + 1

    def _document_starts(self, start: int, stop: int) -> NDArray[np.int64]:
        """In the stream. A part that begins inside a document has nothing of it before, so it begins one too."""
        found = [np.zeros(0, np.int64)]
        for part in range(
            bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        ):
            (index, span), first = self._indices[part], self._starts[part]
            inside = span[max(start - first, 0) : stop - first]
            found += [np.array([first])] * (first >= start)
            found.append(index.starts(inside.start, inside.stop) - span.start + first)
        return np.unique(np.concatenate(found))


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
