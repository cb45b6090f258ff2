"""Tile sizes of the three attention kernels."""

from dataclasses import dataclass, replace

import torch

from primus_kernels._runtime.chips import Chip


@dataclass(frozen=True)
class Tiling:
    queries: int  # tokens times heads
    keys: int
    warps: int
    stages: int


@dataclass(frozen=True)
class Tilings:
    forward: Tiling
    queries: Tiling
    keys: Tiling


# By head size. The first table needs 227 KiB of shared memory, and the second 64 KiB.
_LARGE = {
    64: Tilings(Tiling(64, 64, 4, 3), Tiling(64, 32, 4, 3), Tiling(64, 64, 4, 3)),
    128: Tilings(Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3), Tiling(32, 128, 8, 3)),
    256: Tilings(Tiling(128, 64, 8, 2), Tiling(128, 32, 8, 2), Tiling(64, 64, 8, 2)),
}
# Blackwell's matmuls take more of their operands from shared memory.
_BLACKWELL = _LARGE | {256: replace(_LARGE[256], keys=Tiling(32, 64, 8, 2))}
_SMALL = {
    64: Tilings(Tiling(128, 64, 4, 2), Tiling(64, 64, 4, 1), Tiling(64, 64, 4, 1)),
    128: Tilings(Tiling(128, 64, 4, 1), Tiling(64, 64, 4, 1), Tiling(32, 64, 4, 1)),
    256: Tilings(Tiling(64, 32, 4, 1), Tiling(32, 32, 4, 1), Tiling(32, 32, 4, 1)),
}
_SHORT_WINDOW = {
    64: Tilings(Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 3), Tiling(64, 64, 4, 3)),
    128: Tilings(Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 3), Tiling(32, 64, 4, 3)),
}
_FP32 = Tilings(Tiling(32, 32, 4, 1), Tiling(32, 32, 4, 1), Tiling(32, 32, 4, 1))


def tilings(chip: Chip, dtype: torch.dtype, head_block: int, window: int | None) -> Tilings:
    if dtype == torch.float32:
        return _FP32
    table = chip.select({"sm_90": _LARGE, "sm_100": _BLACKWELL, "default": _SMALL})
    if table is not _SMALL and head_block <= 128 and window is not None and window <= 256:
        table = _SHORT_WINDOW  # most of a large tile would lie outside the window
    return table[max(head_block, 64)]


def dot_precision(chip: Chip, dtype: torch.dtype) -> str:
    """fp32 accuracy from the matrix units. Triton's default would round fp32 inputs to tf32."""
    return "tf32x3" if dtype == torch.float32 and chip.vendor == "nvidia" else "ieee"
