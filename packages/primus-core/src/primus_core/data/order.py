"""Which row each sample is. A pure function of the seed and the sample's index, with no table to build.

Stored runs resume by this order, so it must never change.
"""

import hashlib
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

_ROUNDS = 6
_BLEND_PERIOD = 100_000
_BLOCK = 2**16

type Integers = NDArray[np.int64]


def shuffled(index: int, rows: int, seed: int, source: int = 0) -> int:
    """Each pass over the data visits every row once, in an order of its own."""
    epoch, place = divmod(index, rows)
    # A Feistel network permutes a range of 4**n; walking its cycle brings the result back under `rows`.
    half = max((rows - 1).bit_length() + 1, 2) // 2
    mask = (1 << half) - 1
    while True:
        left, right = place >> half, place & mask
        for turn in range(_ROUNDS):
            noise = hashlib.blake2b(f"{seed}/{source}/{epoch}/{turn}/{right}".encode(), digest_size=8)
            left, right = right, left ^ (int.from_bytes(noise.digest()) & mask)
        place = left << half | right
        if place < rows:
            return place


class Blend:
    """Interleaves sources evenly, so that any stretch of samples holds them in proportion.

    In a period, turn `k` of a source with `n` turns comes at the time `(k + 0.5) / n`.
    """

    def __init__(self, weights: Sequence[float], period: int = _BLEND_PERIOD) -> None:
        shares = np.array(weights) / sum(weights)
        self._counts = np.maximum(np.rint(shares * period), 1).astype(np.int64)
        self._period = int(self._counts.sum())
        self._block = lru_cache(maxsize=2)(self._sorted_block)

    def __call__(self, index: int) -> tuple[int, int]:
        """The source of a sample, and how many samples that source gave before it."""
        period, place = divmod(index, self._period)
        _, first, sources, turns = self._block(place // _BLOCK)
        source = int(sources[place - first])
        return source, period * int(self._counts[source]) + int(turns[place - first])

    def counts_before(self, index: int) -> list[int]:
        """How many of the first `index` samples each source gave."""
        period, place = divmod(index, self._period)
        earlier, first, sources, _ = self._block(place // _BLOCK)
        within = np.bincount(sources[: place - first], minlength=len(earlier))
        return list(map(int, period * self._counts + earlier + within))

    def _sorted_block(self, block: int) -> tuple[Integers, int, Integers, Integers]:
        """Each source's turns before a stretch that holds the block, their sum, and the stretch's turns."""
        # Up to any time, each source is within half a turn of its share.
        margin, counts = len(self._counts) + 2, self._counts
        times = np.array([block * _BLOCK - margin, (block + 1) * _BLOCK + margin]) / self._period
        starts, stops = np.clip(np.ceil(times[:, None] * counts - 0.5).astype(np.int64), 0, counts)
        turns = np.concatenate([np.arange(start, stop) for start, stop in zip(starts, stops, strict=True)])
        sources = np.repeat(np.arange(len(counts)), stops - starts)
        order = np.argsort((turns + 0.5) / counts[sources], kind="stable")
        return starts, int(starts.sum()), sources[order], turns[order]
