"""Tokens laid out in rows: a stream that is cut anywhere, or samples that stay whole."""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from primus_core.data.batch import Sample
from primus_core.data.packing import pack
from primus_core.data.samples import StoredSamples
from primus_core.errors import ConfigError
from primus_core.files import shown


class Stream:
    """Token files end to end, cut into rows that overlap by the one token that targets are shifted by."""

    def __init__(self, parts: Sequence[tuple[str, NDArray[Any]]], length: int, vocab_size: int) -> None:
        self._parts, self._length, self._vocab_size = parts, length, vocab_size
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
        return [Sample.whole(np.concatenate(pieces))]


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
