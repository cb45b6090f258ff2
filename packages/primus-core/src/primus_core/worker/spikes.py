"""`optimizer.skip_spikes`: the gradient norm above which a step leaves the weights and the optimizer as they are."""

import math
from collections.abc import Sequence

import numpy as np

WINDOW = 128
FEWEST = 16


class GradientNorms:
    """Those of skipped steps count too, so that a lasting rise becomes the new normal within a few steps."""

    def __init__(self, earlier: Sequence[float], done: int, deviations: float | None) -> None:
        """`earlier` are the norms of the steps up to `done`."""
        self._norms, self._first, self._deviations = list(earlier), done + 1 - len(earlier), deviations

    def add(self, norm: float) -> None:
        self._norms.append(norm)

    def before(self, step: int) -> list[float]:
        end = step - self._first
        return self._norms[max(end - WINDOW, 0) : end]

    def limit(self, step: int) -> float:
        """An fp32 number, so that a device and the host compare a norm with it alike."""
        if not self._deviations or len(norms := self.before(step)) < FEWEST:
            return math.inf
        return float(np.float32(np.mean(norms) + self._deviations * np.std(norms, ddof=1)))
