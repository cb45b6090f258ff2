"""Rotary frequencies. The angle of a channel pair is its position times its frequency, in fp32."""

import math
from array import array

from primus_core.model.description import Model


def rotary_frequencies(model: Model, *, long: bool = False) -> tuple[float, ...]:
    """Rounded to fp32. `long` asks for those that LongRoPE gives a sample beyond the original context."""
    pairs = model.rotary_dim // 2
    plain = [model.rope_theta ** -(pair / pairs) for pair in range(pairs)]
    if not (scaling := model.rope_scaling):
        return tuple(array("f", plain))
    if scaling.type == "longrope":
        divisors = scaling.long_factor if long else scaling.short_factor
        return tuple(array("f", (each / divisor for each, divisor in zip(plain, divisors, strict=True))))
    turns = [scaling.original_positions * each / (2 * math.pi) for each in plain]
    bounds, kept = (scaling.low_freq_factor, scaling.high_freq_factor), [0.0] * pairs
    if scaling.type == "llama3":
        kept = [_ramp(each, *bounds) for each in turns]
    elif scaling.type == "yarn":
        # Its ramp is linear in the channel, where llama3's is linear in the turns.
        last, first = (pairs * math.log(turns[0] / each) / math.log(model.rope_theta) for each in bounds)
        first, last = (math.floor(first), math.ceil(last)) if scaling.truncate else (first, last)
        kept = [1 - _ramp(pair, max(first, 0), min(last, model.rotary_dim - 1)) for pair in range(pairs)]
    scaled = (each * (share + (1 - share) / scaling.factor) for each, share in zip(plain, kept, strict=True))
    return tuple(array("f", scaled))


def _ramp(value: float, start: float, end: float) -> float:
    return float(value > start) if start == end else min(max((value - start) / (end - start), 0), 1)
