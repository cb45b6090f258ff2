"""How far a run has read its data."""

from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class Position:
    """The place in one shuffled stream of rows."""

    sources: tuple[str, ...]
    """What the rows are cut from, by content."""
    rows: int
    """In one pass."""
    seed: int
    key: int
    """With the seed, it decides the order."""
    done: int = 0

    def cut_into(self, rows: int, sources: tuple[str, ...]) -> Self:
        """The same share of a pass, where the tokens now lie in other rows."""
        return replace(self, sources=sources, rows=rows, done=self.done * rows // self.rows)


@dataclass(frozen=True)
class Cursor:
    samples: int = 0
    """Rows trained on so far, which is the global index of the next one."""
    in_mix: int = 0
    """Those of them that came from the present data and weights. `train.epochs` counts these."""
    positions: tuple[Position, ...] = ()
    """Also of sources that the mix no longer has, so that a later branch can take them up again."""


START = Cursor()
