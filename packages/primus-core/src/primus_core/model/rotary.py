"""Rotary frequencies. The angle of a channel pair is the fp32 product of position and frequency."""

import math

import numpy as np
from numpy.typing import NDArray

from primus_core.model.description import Model


def rotary_frequencies(model: Model) -> NDArray[np.float32]:
    pairs = np.arange(model.rotary_dim // 2)
    frequencies = model.rope_theta ** -(pairs / len(pairs))
    if scaling := model.rope_scaling:
        turns = scaling.original_positions * frequencies / (2 * math.pi)
        bounds = np.array([scaling.low_freq_factor, scaling.high_freq_factor])
        kept = np.zeros_like(frequencies)
        if scaling.type == "llama3":
            kept = np.interp(turns, bounds, [0, 1])
        elif scaling.type == "yarn":
            # Its ramp is straight over the channels, where llama3's is straight over the turns.
            last, first = len(pairs) * np.log(turns[0] / bounds) / math.log(model.rope_theta)
            first, last = (math.floor(first), math.ceil(last)) if scaling.truncate else (first, last)
            first, last = max(first, 0), min(last, model.rotary_dim - 1)
            kept = 1 - np.clip((pairs - first) / (last - first or 1e-3), 0, 1)
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    return frequencies.astype(np.float32)
