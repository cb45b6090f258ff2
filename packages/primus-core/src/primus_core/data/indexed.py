"""Megatron's `.bin`/`.idx` token files.

`.bin` holds the tokens end to end. `.idx` holds a header, then the length (int32) and byte offset (int64)
of each sequence, then the index of the sequence at which each document starts (int64).
"""

import itertools
import shutil
import struct
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from primus_core.data.local import LocalFile
from primus_core.data.token_files import Header, missing_half
from primus_core.digests import Readable
from primus_core.errors import ConfigError
from primus_core.files import replacing, shown

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, document marks
_TYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_SEARCHED = 2**12  # entries of the index in one read

type Read = Callable[[int, int], bytes]  # start and size
# Tokens, the length of each sequence among them, and whether each sequence ends a document.
type Block = tuple[NDArray[Any], NDArray[np.int64], NDArray[np.bool_]]


def read_header(prefix: str, index: Readable, data_size: int) -> Header:
    head = index.read(0, _HEADER.size) if index.size >= _HEADER.size else bytes(_HEADER.size)
    magic, version, code, sequences, marks = _HEADER.unpack(head)
    if magic != _MAGIC or version != 1 or code not in _TYPES:
        raise ConfigError(f"{shown(prefix)}.idx is not a Megatron index of whole-number tokens (version 1)")
    if index.size < _HEADER.size + 12 * sequences:
        raise ConfigError(f"{shown(prefix)}.idx is cut short")
    size, width = 0, np.dtype(_TYPES[code]).itemsize
    if sequences:
        (last_length,) = struct.unpack("<i", index.read(_HEADER.size + 4 * (sequences - 1), 4))
        (last_offset,) = struct.unpack("<q", index.read(_HEADER.size + 12 * sequences - 8, 8))
        size = last_offset + last_length * width
    if data_size != size:
        raise ConfigError(f"{shown(prefix)}.bin has {data_size:,} bytes, and its index describes {size:,}")
    return Header(_TYPES[code], size // width, sequences, marks - 1)


def local_header(prefix: str) -> Header:
    for path in (prefix + ".idx", prefix + ".bin"):
        if not Path(path).is_file():
            raise missing_half(path)
    return read_header(prefix, LocalFile(prefix + ".idx"), LocalFile(prefix + ".bin").size)


def read_tokens(prefix: str) -> NDArray[Any]:
    """All tokens of a local pair of files, mapped into memory."""
    header = local_header(prefix)
    return np.memmap(prefix + ".bin", header.dtype, "r") if header.tokens else np.zeros(0, header.dtype)


def document_starts(header: Header, read: Read, start: int, stop: int) -> NDArray[np.int64]:
    """The offsets in `[start, stop)` at which a document starts, from a few blocks of the index."""
    width, sequences = np.dtype(header.dtype).itemsize, header.sequences
    offsets = _SortedColumn(read, _HEADER.size + 4 * sequences, sequences, header.tokens * width)
    first, found = offsets.between(start * width, stop * width)
    if not found.size:
        return found
    marks = _SortedColumn(read, _HEADER.size + 12 * sequences, header.documents + 1, sequences)
    return np.unique(found[marks.between(first, first + len(found))[1] - first] // width)


class _SortedColumn(NamedTuple):
    read: Read
    offset: int
    length: int
    largest: int

    def between(self, low: int, high: int) -> tuple[int, NDArray[np.int64]]:
        """The index of the first value that is at least `low`, and the values from there that are below `high`."""
        at, values = self._block_with(low)
        while at + len(values) < self.length and values[-1] < high:
            values = np.concatenate([values, self._block(at + len(values), len(values))])
        first, last = np.searchsorted(values, [low, high])
        return at + int(first), values[first:last]

    def _block_with(self, value: int) -> tuple[int, NDArray[np.int64]]:
        """Interpolation search, as each read may be a request. Bisection takes over where that is slow."""
        left, right, least, most = 0, self.length, 0, self.largest
        for turn in itertools.count():
            share = (value - least) / max(most - least, 1) if turn < 3 else 0.5
            at = max(left, min(left + int(share * (right - left)) - _SEARCHED // 2, right - _SEARCHED))
            values = self._block(at)
            if at > left and values[0] >= value:
                right, most = at, int(values[0])
            elif at + len(values) < right and values[-1] < value:
                left, least = at + len(values), int(values[-1])
            else:
                break
        return at, values

    def _block(self, at: int, count: int = _SEARCHED) -> NDArray[np.int64]:
        return np.frombuffer(self.read(self.offset + 8 * at, 8 * min(count, self.length - at)), "<i8")


def read_lengths(prefix: str) -> NDArray[np.int64]:
    """The length of each sequence."""
    with Path(prefix + ".idx").open("rb") as stream:
        sequences = _HEADER.unpack(stream.read(_HEADER.size))[3]
        return np.fromfile(stream, "<i4", sequences).astype(np.int64)


def write_tokens(prefix: str, blocks: Iterable[Block], vocab_size: int) -> None:
    """Stream blocks to disk. The index appears last, so a pair that has one is complete."""
    code = 8 if vocab_size <= 2**16 else 4
    dtype = np.dtype(_TYPES[code])
    sequences = documents = offset = 0
    folder = Path(prefix).parent
    folder.mkdir(parents=True, exist_ok=True)
    with (
        replacing(Path(prefix + ".idx")) as index,
        replacing(Path(prefix + ".bin")) as data,
        # The index's three columns lie end to end, so two of them wait on disk.
        tempfile.TemporaryFile(dir=folder) as offsets,
        tempfile.TemporaryFile(dir=folder) as marks,
    ):
        index.seek(_HEADER.size)
        marks.write(struct.pack("<q", 0))
        for tokens, lengths, ends in blocks:
            data.write(tokens.astype(dtype).tobytes())
            index.write(lengths.astype("<i4").tobytes())
            offsets.write((offset + (lengths.cumsum() - lengths) * dtype.itemsize).astype("<i8").tobytes())
            marks.write((sequences + 1 + np.flatnonzero(ends)).astype("<i8").tobytes())
            sequences += len(lengths)
            documents += int(ends.sum())
            offset += len(tokens) * dtype.itemsize
        for column in (offsets, marks):
            column.seek(0)
            shutil.copyfileobj(column, index)
        index.seek(0)
        index.write(_HEADER.pack(_MAGIC, 1, code, sequences, documents + 1))
