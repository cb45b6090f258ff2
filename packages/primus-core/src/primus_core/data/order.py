"""Which row each sample is. A pure function of the seed and the sample's index, with no table to build.

Stored runs resume by this order, so it must never change.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

_ROUNDS = 6
_BLEND_PERIOD = 100_000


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
    """Interleaves sources evenly, so that any stretch of samples holds them in proportion."""

    def __init__(self, weights: Sequence[float]) -> None:
        shares = np.array(weights) / sum(weights)
        self._counts = np.maximum(np.rint(shares * _BLEND_PERIOD), 1).astype(np.int64)
        turns = np.concatenate([np.arange(count) for count in self._counts])
        sources = np.repeat(np.arange(len(weights)), self._counts)
        order = np.argsort((turns + 0.5) / self._counts[sources], kind="stable")
        self._sources, self._turns = sources[order], turns[order]

    def __call__(self, index: int) -> tuple[int, int]:
        """The source of a sample, and how many samples that source gave before it."""
        period, place = divmod(index, len(self._sources))
        source = int(self._sources[place])
        return source, period * int(self._counts[source]) + int(self._turns[place])
