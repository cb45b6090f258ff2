"""From a sample's global index to a row of one source, given where each source stood at the start."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from primus_core.data.cursor import Cursor, Position
from primus_core.data.order import Blend, shuffled


class Mix:
    def __init__(
        self,
        rows: Mapping[tuple[str, ...], int],
        weights: Sequence[float],
        seed: int,
        start: Cursor,
        length: int = 0,
    ) -> None:
        """`rows` has the rows in a pass over each stream. Without weights, a pass holds each row once.

        `length` is that of a row, which matters only with `start.block`.
        """
        block, length = start.block, length if start.block else 0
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
            same_blocks = (
                block > 0
                and (before.block, before.sources) == (block, sources)
                and before.rows * before.length // block == count * length // block
            )
            after = (
                before.with_length(length, count)
                if same_blocks
                else replace(before.cut_into(count, sources), block=block, length=length)
            )
            self._positions.append(after.with_seed(seed))
            earlier_rows += before.rows if before.sources == sources else count
            if before.done and after != before and not same_blocks:
                self.cut_again.append(sources)
        self._start = replace(start, in_mix=start.in_mix * sum(sizes) // earlier_rows)
        self._drawn = self._blend.counts_before(self._start.in_mix)
        present = {source for sources in rows for source in sources}
        self._unused = tuple(each for each in exact.values() if not present.issuperset(each.sources))

    def __call__(self, sample: int) -> tuple[int, int]:
        """The stream's number, and the row in it."""
        stream, drawn = self._draw(sample)
        at = self._positions[stream]
        return stream, _row(at, at.done + drawn)

    def trained(self, sample: int) -> int:
        """How many of the row's first targets an earlier phase has trained on."""
        stream, drawn = self._draw(sample)
        return 0 if drawn else self._positions[stream].trained

    def cursor(self, samples: int) -> Cursor:
        in_mix = samples - self._start.samples + self._start.in_mix
        counts = zip(self._positions, self._blend.counts_before(in_mix), self._drawn, strict=True)
        moved = (
            replace(at, done=at.done + now - before, trained=at.trained * (now == before))
            for at, now, before in counts
        )
        return Cursor(samples, in_mix, (*self._unused, *moved), self._start.block)

    def _draw(self, sample: int) -> tuple[int, int]:
        """The stream's number, and how many rows it has given since the start."""
        stream, drawn = self._blend(sample - self._start.samples + self._start.in_mix)
        return stream, drawn - self._drawn[stream]


def _row(at: Position, index: int) -> int:
    """A block's rows come one after another, and those that fill no block come last."""
    size = at.block // at.length if at.block else 1
    blocks, (passes, place) = at.rows // size, divmod(index, at.rows)
    if place >= blocks * size:
        return place

    def next_block(row: int) -> int:
        return row // at.rows * blocks + min(-(-(row % at.rows) // size), blocks)

    reseeded = [(next_block(start), seed) for start, seed in at.reseeded]
    return _block(passes * blocks + place // size, blocks, at, reseeded) * size + place % size


def _block(index: int, blocks: int, at: Position, reseeded: list[tuple[int, int]]) -> int:
    """A new seed shuffles what is left of its pass, and the passes after it."""
    first = index - index % blocks
    for start, seed in reversed(reseeded):
        if start <= first:
            return shuffled(index, blocks, seed, at.key)
        if start <= index:
            index = start + shuffled(index - start, first + blocks - start, seed, at.key)
    return shuffled(index, blocks, at.seed, at.key)
