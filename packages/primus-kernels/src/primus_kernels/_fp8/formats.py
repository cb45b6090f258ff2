"""Which FP8 format each operand gets on each chip, and how its scale is chosen."""

from typing import NamedTuple

import torch

from primus_kernels._runtime.chips import Chip


class Format(NamedTuple):
    """A tensor's scale is the least power of `2 ** step` that brings it below `2 ** top`."""

    dtype: torch.dtype
    top: int
    step: int


# A coarse step gives up that many binades of range, and no precision, so that a scale seldom changes from one
# call to the next. Gradients move most, and their format has 32 binades where the other has 18.
_STANDARD = {
    "weight": Format(torch.float8_e4m3fn, 8, 1),
    "input": Format(torch.float8_e4m3fn, 8, 2),
    "gradient": Format(torch.float8_e5m2, 15, 4),
}
_MI300 = {
    "weight": Format(torch.float8_e4m3fnuz, 7, 1),
    "input": Format(torch.float8_e4m3fnuz, 7, 2),
    "gradient": Format(torch.float8_e5m2fnuz, 15, 4),
}
_AMD_WITH_STANDARD = ("gfx950", "gfx1200", "gfx1201")


def formats(chip: Chip) -> dict[str, Format]:
    if chip.arch == "gfx942":
        return _MI300
    if chip.vendor == "amd" and chip.arch not in _AMD_WITH_STANDARD:
        raise RuntimeError(f"FP8 needs an MI300X or a later GPU, and this one is {chip.arch}")
    if chip.vendor == "nvidia" and int(chip.arch.removeprefix("sm_")) < 89:
        raise RuntimeError(f"FP8 needs an Ada, Hopper or later GPU, and this one is {chip.arch}")
    return _STANDARD
