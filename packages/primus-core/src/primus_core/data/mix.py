"""From a sample's global index to a row of one source, given where each source stood at the start."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from primus_core.data.cursor import Cursor, Position
from primus_core.data.order import Blend, shuffled


class Mix:
    def __init__(
        self, rows: Mapping[tuple[str, ...], int], weights: Sequence[float], seed: int, start: Cursor
    ) -> None:
        """`rows` has the rows in a pass over each stream. Without weights, a pass holds each row once."""
        sizes, earlier_rows = list(rows.values()), 0
        self._blend = Blend(weights) if weights else Blend(sizes, period=sum(sizes))
        exact = {each.sources: each for each in start.positions}
        holding = {source: each for each in start.positions for source in each.sources}
        self._positions: list[Position] = []
        self.cut_again: list[tuple[str, ...]] = []
        """The streams whose earlier rows were other ones, so that only their share of a pass carries over."""
        for key, (sources, count) in enumerate(rows.items()):
            before = (
                exact.pop(sources, None) or holding.get(sources[0]) or Position(sources, count, seed, key)
            )
            after = before.cut_into(count, sources)
            self._positions.append(after.with_seed(seed))
            earlier_rows += before.rows if before.sources == sources else count
            if before.done and after != before:
                self.cut_again.append(sources)
        self._start = replace(start, in_mix=start.in_mix * sum(sizes) // earlier_rows)
        self._drawn = self._blend.counts_before(self._start.in_mix)
        present = {source for sources in rows for source in sources}
        self._unused = tuple(each for each in exact.values() if not present.issuperset(each.sources))

    def __call__(self, sample: int) -> tuple[int, int]:
        """The stream's number, and the row in it."""
        stream, drawn = self._blend(sample - self._start.samples + self._start.in_mix)
        at = self._positions[stream]
        return stream, _row(at, at.done + drawn - self._drawn[stream])

    def cursor(self, samples: int) -> Cursor:
        in_mix = samples - self._start.samples + self._start.in_mix
        counts = zip(self._positions, self._blend.counts_before(in_mix), self._drawn, strict=True)
        moved = (replace(at, done=at.done + now - before) for at, now, before in counts)
        return Cursor(samples, in_mix, (*self._unused, *moved))


def _row(at: Position, index: int) -> int:
    """A new seed shuffles what is left of its pass, and the passes after it."""
    first = index - index % at.rows
    for start, seed in reversed(at.reseeded):
        if start <= first:
            return shuffled(index, at.rows, seed, at.key)
        index = start + shuffled(index - start, first + at.rows - start, seed, at.key)
    return shuffled(index, at.rows, at.seed, at.key)
