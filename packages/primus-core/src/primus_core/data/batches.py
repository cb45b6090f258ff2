"""Batches for training and evaluation, by the global index of their samples."""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from primus_core.backend.plan import Tokens
from primus_core.config.experiment import Experiment
from primus_core.data.batch import Batch
from primus_core.data.indexed import read_tokens
from primus_core.data.order import Blend, shuffled
from primus_core.errors import ConfigError
from primus_core.files import shown

type Row = NDArray[np.int64]


class _Stream:
    """Token files end to end, cut into rows that overlap by the one token that targets are shifted by."""

    def __init__(self, parts: Sequence[tuple[str, NDArray[Any]]], length: int, vocab_size: int) -> None:
        self._parts, self._length, self._vocab_size = parts, length, vocab_size
        self._starts = [0, *itertools.accumulate(len(tokens) for _, tokens in parts)]
        self.tokens = self._starts[-1]
        self.full_rows = max(self.tokens - 1, 0) // length
        self.rows = math.ceil(max(self.tokens - 1, 0) / length)

    def row(self, index: int) -> Row:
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
        return np.concatenate(pieces)


class Batches:
    def __init__(
        self, experiment: Experiment, train: Sequence[Tokens], held: Sequence[Tokens], eos: int | None
    ) -> None:
        data = experiment.data
        self._length, self._vocab_size = data.seq_length, experiment.model.vocab_size
        self._seed, self._mock = experiment.train.seed, data.mock
        self._masked_after = eos if data.mask_eos else None
        heads, tails = [], [(each.prefix, read_tokens(each.prefix)) for each in held]
        for each in train:
            tokens = read_tokens(each.prefix)
            cut = len(tokens) - (0 if held else math.ceil(len(tokens) * data.held_out))
            heads.append((each.prefix, tokens[:cut]))
            tails.append((each.prefix, tokens[cut:]))
        weights = [each.weight for each in train if each.weight]
        groups = [[head] for head in heads] if weights else [heads]
        self._train = [_Stream(group, self._length, self._vocab_size) for group in groups]
        self._held = _Stream(tails, self._length, self._vocab_size)
        self._blend = Blend(weights) if weights else None
        self.train_tokens = sum(stream.tokens for stream in self._train)
        self.eval_tokens = self._held.tokens
        if not data.mock:
            self._check(experiment)

    def train(self, samples: Sequence[int]) -> Batch:
        return self._batch([self._train_row(sample) for sample in samples])

    def eval(self, samples: Sequence[int]) -> Batch:
        """Each held-out row comes once, whatever the seed. Past the last, rows are empty and masked."""
        return self._batch([self._eval_row(sample) for sample in samples])

    def _train_row(self, sample: int) -> Row:
        if self._mock:
            return self._random_row(self._seed, 0, sample)
        source, index = self._blend(sample) if self._blend else (0, sample)
        stream = self._train[source]
        return stream.row(shuffled(index, stream.full_rows, self._seed, source))

    def _eval_row(self, sample: int) -> Row:
        if self._mock:
            return self._random_row(0, 1, sample)
        if sample >= self._held.rows:
            return np.zeros(1, np.int64)
        # Shuffled, so that a short evaluation still sees every file.
        return self._held.row(shuffled(sample, self._held.rows, 0))

    def _random_row(self, *key: int) -> Row:
        return np.random.default_rng(key).integers(self._vocab_size, size=self._length + 1)

    def _batch(self, rows: list[Row]) -> Batch:
        padded = np.zeros((len(rows), self._length + 1), np.int64)
        for target, row in zip(padded, rows, strict=True):
            target[: len(row)] = row
        tokens, places = padded[:, :-1].copy(), np.arange(self._length)
        mask = places < np.array([len(row) - 1 for row in rows])[:, None]
        if self._masked_after is not None:
            mask &= tokens != self._masked_after
        return Batch(tokens, padded[:, 1:].copy(), mask, np.tile(places, (len(rows), 1)))

    def _check(self, experiment: Experiment) -> None:
        for number, stream in enumerate(self._train, 1):
            if not stream.full_rows:
                which = f"entry {number} of the blend" if self._blend else "the data"
                raise experiment.error(
                    f"{which} has {stream.tokens:,} tokens to train on, and one row needs "
                    f"{self._length + 1:,}. Add data, or lower data.seq_length.",
                    *("data.files", "data.seq_length"),
                )
        if experiment.eval.steps and not self._held.rows:
            raise experiment.error(
                "too few tokens are held out to evaluate on. Raise data.held_out, or set eval.steps to 0.",
                *("data.eval_files", "data.held_out"),
            )
