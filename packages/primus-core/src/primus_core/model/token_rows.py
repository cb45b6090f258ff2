"""Finding the tokens whose rows in the embedding or the output layer a model never learnt."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Of the median distance to the other rows. SmolLM2-135M's chat tokens are at 0.02, and at 0.13 after tuning.
_TWIN = 0.05
_CHUNK_ROWS = 4096


def unlearnt(matrix: NDArray[Any], tokens: Collection[int]) -> set[int]:
    """Those of `tokens` whose row has a near twin.

    Every token that training never showed gets the same gradient, so their rows end up in one place. No
    change to the layers can then tell one of them from another.
    """
    ids = np.array(sorted(tokens), np.int64)
    rows = matrix[ids].astype(np.float32)
    squares = np.empty((len(ids), len(matrix)), np.float32)
    for start in range(0, len(matrix), _CHUNK_ROWS):
        chunk = matrix[start : start + _CHUNK_ROWS].astype(np.float32)
        squares[:, start : start + len(chunk)] = np.square(chunk).sum(1) - 2 * rows @ chunk.T
    squares += np.square(rows).sum(1, keepdims=True)
    usual = np.median(squares, axis=1)
    squares[np.arange(len(ids)), ids] = np.inf
    return set(ids[squares.min(1) < _TWIN**2 * usual].tolist())
