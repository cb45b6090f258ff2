"""Reading rows from an object store before they are asked for, so that a step does not wait for requests."""

from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from primus_core.data.batch import Sample
from primus_core.data.rows import Stream

_REQUESTS = 16
_MOST_TOKENS = 2**23  # that are being read, or wait in memory


class ReadAhead:
    def __init__(self, length: int) -> None:
        self._pool = ThreadPoolExecutor(_REQUESTS, "read-ahead")
        self._most = max(_MOST_TOKENS // length, _REQUESTS)
        self._started: dict[tuple[Stream, int], Future[list[Sample]]] = {}
        self._queued = OrderedDict[tuple[Stream, int], None]()

    def expect(self, rows: Iterable[tuple[Stream, int]]) -> None:
        self._queued.update((row, None) for row in rows if row not in self._started)
        while self._queued and len(self._started) < self._most:
            (stream, index), _ = self._queued.popitem(last=False)
            self._started[stream, index] = self._pool.submit(stream.row, index)

    def row(self, stream: Stream, index: int) -> list[Sample]:
        """A read that failed raises here, at the step that needs it."""
        self._queued.pop((stream, index), None)
        started = self._started.pop((stream, index), None)
        self.expect(())
        return started.result() if started else stream.row(index)
