"""Where the documents of a token file begin. Only its index is read, so any token may mean anything."""

from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray

from primus_core.data.indexed import _HEADER, _TYPES


class DocumentIndex:
    def __init__(self, prefix: str) -> None:
        index = np.asarray(np.memmap(prefix + ".idx", np.uint8, "r"))
        _, _, code, sequences, marks = _HEADER.unpack(index[: _HEADER.size].tobytes())
        columns = index[_HEADER.size + 4 * sequences :]
        self._offsets = columns[: 8 * sequences].view("<i8")
        self._marks = columns[8 * sequences :][: 8 * marks].view("<i8")
        self._itemsize = np.dtype(_TYPES[code]).itemsize

    def starts(self, start: int, stop: int) -> NDArray[np.int64]:
        """The token offsets from `start` up to `stop` at which a document begins."""
        # The columns are not aligned in the file, and NumPy's search would copy them whole.
        sequences = (bisect_left(self._offsets, at * self._itemsize) for at in (start, stop))
        first, last = (bisect_left(self._marks, sequence) for sequence in sequences)
        return np.unique(self._offsets[self._marks[first:last]] // self._itemsize)
