"""Rotary frequencies. The angle of a channel pair is the fp32 product of position and frequency."""

import math

import numpy as np
from numpy.typing import NDArray

from primus_core.model.description import Model


def rotary_frequencies(model: Model) -> NDArray[np.float32]:
    frequencies = model.rope_theta ** -(np.arange(0, model.head_dim, 2) / model.head_dim)
    if scaling := model.rope_scaling:
        kept = np.zeros_like(frequencies)
        if scaling.type == "llama3":
            turns = scaling.original_positions * frequencies / (2 * math.pi)
            kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    return frequencies.astype(np.float32)
