"""Megatron's `.bin`/`.idx` token files.

`.bin` holds the tokens end to end. `.idx` holds a header, then the length (int32) and byte offset (int64)
of each sequence, then the index of the sequence at which each document starts (int64).
"""

import shutil
import struct
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from primus_core.errors import ConfigError
from primus_core.files import replacing, shown

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, document marks
_TYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}

# Tokens, the length of each sequence among them, and whether each sequence ends a document.
type Block = tuple[NDArray[Any], NDArray[np.int64], NDArray[np.bool_]]


def read_tokens(prefix: str) -> NDArray[Any]:
    """All tokens of a pair of files, mapped into memory."""
    index, data = Path(prefix + ".idx"), Path(prefix + ".bin")
    for path in (index, data):
        if not path.is_file():
            raise ConfigError(f"{shown(path)} is missing: token files come as a .bin and .idx pair")
    with index.open("rb") as stream:
        header = stream.read(_HEADER.size).ljust(_HEADER.size, b"\0")
    magic, version, code, sequences, _ = _HEADER.unpack(header)
    if magic != _MAGIC or version != 1 or code not in _TYPES:
        raise ConfigError(f"{shown(index)} is not a Megatron index of whole-number tokens (version 1)")
    if index.stat().st_size < _HEADER.size + 12 * sequences:
        raise ConfigError(f"{shown(index)} is cut short")
    if not sequences:
        raise ConfigError(f"{shown(data)} holds no tokens")
    dtype = np.dtype(_TYPES[code])
    last_length = np.fromfile(index, "<i4", 1, offset=_HEADER.size + 4 * (sequences - 1))[0]
    last_offset = np.fromfile(index, "<i8", 1, offset=_HEADER.size + 12 * sequences - 8)[0]
    size = int(last_offset) + int(last_length) * dtype.itemsize
    if data.stat().st_size != size:
        raise ConfigError(
            f"{shown(data)} has {data.stat().st_size:,} bytes, and its index describes {size:,}"
        )
    return np.memmap(data, dtype, "r")


def read_lengths(prefix: str) -> NDArray[np.int64]:
    """The length of each sequence."""
    with Path(prefix + ".idx").open("rb") as stream:
        sequences = _HEADER.unpack(stream.read(_HEADER.size))[3]
        return np.fromfile(stream, "<i4", sequences).astype(np.int64)


def count_documents(prefix: str) -> int:
    with Path(prefix + ".idx").open("rb") as stream:
        return int(_HEADER.unpack(stream.read(_HEADER.size))[4]) - 1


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
