"""A suite's cases, held on disk until its end tag says which of them are attempts at one test."""

import pickle
import tempfile
from collections.abc import Iterator
from typing import IO, Any

_BATCH_CHARACTERS = 2**20


class Spool:
    """A list of rows that takes little memory. Append to it, then read it any number of times."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._batch: list[tuple[Any, ...]] = []
        self._size = self._batches = 0

    def append(self, row: tuple[Any, ...], characters: int) -> None:
        self._batch.append(row)
        self._size += characters + 400  # for the objects of a row
        if self._size > _BATCH_CHARACTERS:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            pickle.dump(self._batch, self._file)
            self._batch, self._size, self._batches = [], 0, self._batches + 1

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        if self._file:
            self._file.seek(0)
            for _ in range(self._batches):
                yield from pickle.load(self._file)
        yield from self._batch

    def close(self) -> None:
        if self._file:
            self._file.close()
