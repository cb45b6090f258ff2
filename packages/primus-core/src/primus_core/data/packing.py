"""Which samples share a row. Stored runs resume by this, so it must never change."""

import bisect

import numpy as np
from numpy.typing import NDArray

_SCATTER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio


def pack(lengths: NDArray[np.int64], room: int) -> NDArray[np.int64]:
    """The row of each sample. Longest first, each goes into the fullest row that still has room for it."""
    # Samples of one length are scattered, or neighbours in a sorted file would share their rows.
    order = np.lexsort((np.arange(len(lengths), dtype=np.uint64) * _SCATTER, -lengths))
    homes, rows = np.empty(len(lengths), np.int64), 0
    gaps: list[int] = []
    with_gap: dict[int, list[int]] = {}
    for sample, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        at = bisect.bisect_left(gaps, length)
        if at == len(gaps):
            gap, row, rows = room, rows, rows + 1
        else:
            gap = gaps[at]
            row = with_gap[gap].pop()
            if not with_gap[gap]:
                del gaps[at], with_gap[gap]
        homes[sample] = row
        if left := gap - length:
            if left not in with_gap:
                bisect.insort(gaps, left)
            with_gap.setdefault(left, []).append(row)
    return homes
