"""Tile sizes of the recurrence's kernels."""

import functools
from dataclasses import dataclass

import torch

from primus_kernels._runtime.chips import Chip, next_power_of_2


@dataclass(frozen=True)
class Tiling:
    key_block: int
    value_block: int
    warps: int
    stages: int


@dataclass(frozen=True)
class Tilings:
    prepare: Tiling
    scan: Tiling
    gradients: Tiling


def chunk_size(dtype: torch.dtype) -> int:
    """fp32 matmuls do not use the matrix units, so their tiles must fit in registers."""
    return 16 if dtype == torch.float32 else 64


@functools.cache
def tilings(chip: Chip, dtype: torch.dtype, key_dim: int, value_dim: int) -> Tilings:
    """A scan holds all the key columns of some value columns, and the gradients' kernel the reverse."""
    keys, values = (max(next_power_of_2(dim), chunk_size(dtype)) for dim in (key_dim, value_dim))
    if dtype == torch.float32:
        return Tilings(Tiling(32, 0, 1, 1), Tiling(keys, 16, 4, 1), Tiling(16, values, 4, 1))
    # Stages in flight are what shared memory has room for: 227 KiB on these two, 64 KiB on some others.
    roomy = 3 if keys <= 128 else 2
    stages = chip.select({"sm_90": roomy, "sm_100": roomy, "default": 1})
    prefetch = chip.arch == "sm_90" and values == 128
    return Tilings(
        prepare=Tiling(64, 0, 4, min(stages, 2)),
        scan=Tiling(keys, 64, 4, stages),
        gradients=Tiling(64 if values <= 64 else 32, values, 4, 1 + prefetch),
    )
