"""The mean of several checkpoints' weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from primus_core.model.weights import Weights


def averaged(each: Sequence[Weights], dtype: DTypeLike | None = None) -> Weights:
    """Summed in fp64, a tensor at a time, and rounded to `dtype`. Default: the type of the last."""

    def read(name: str) -> NDArray[Any]:
        last = each[-1](name)
        if last.dtype.kind in "iub":
            return last
        total = last.astype(np.float64)
        for weights in each[:-1]:
            total += weights(name).astype(np.float64)
        total /= len(each)
        return total.astype(dtype or last.dtype)

    return read if len(each) > 1 else each[0]
