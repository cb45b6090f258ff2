"""The batch that every engine is fed, and the samples that it is made of."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Sample(NamedTuple):
    tokens: NDArray[np.int64]
    trained: NDArray[np.bool_]
    positions: NDArray[np.int64] | None = None
    """[3, tokens], for a model with three position axes."""

    @classmethod
    def whole(cls, tokens: NDArray[np.int64]) -> "Sample":
        return cls(tokens, np.ones(len(tokens), np.bool_))


@dataclass(frozen=True)
class Batch:
    """Rows of `seq_length` tokens. Every array is [rows, seq_length] unless it says otherwise.

    A step's loss is the sum of the cross-entropy over `loss_mask`, in all of its batches on all ranks,
    divided once by the count of that mask.
    """

    tokens: NDArray[np.int64]
    targets: NDArray[np.int64]
    """The token to predict at each place, already shifted. Always a valid id."""
    loss_mask: NDArray[np.bool_]
    positions: NDArray[np.int64]
    """For rotary embeddings. [3, rows, seq_length] when the samples have three position axes."""
    segments: NDArray[np.int32] | None = None
    """Which sample of its row each token belongs to, counting up from 0. No attention or recurrent state
    crosses from one to the next. None when each row is a single segment."""
    padding: NDArray[np.bool_] | None = None
    """The places after a row's last sample, which are a segment of their own. None in pretraining."""
