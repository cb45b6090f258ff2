"""Where a family's safetensors files keep each of our tensors."""

import re
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from primus_core.model.family import Family

_EXPERT = re.compile(r"(.*\.experts\.)(\d+)\.(gate|up|down)_proj\.(weight|bias)")


@dataclass(frozen=True)
class Place:
    """A stored tensor, or one expert's part of a stored stack."""

    stored: str
    expert: int | None = None
    half: int | None = None
    """0 for the gate and 1 for the up projection, where they are stored together."""
    alternating: bool = False
    transposed: bool = False

    def stack_shape(self, shape: tuple[int, ...], experts: int) -> tuple[int, ...]:
        """The stored tensor's shape, given that of ours."""
        if self.expert is None:
            return shape
        shape = (shape[0] * (1 if self.half is None else 2), *shape[1:])
        return (experts, *(shape[::-1] if self.transposed else shape))

    def view(self, expert: NDArray[Any]) -> NDArray[Any]:
        """Our tensor, as a view into one expert's slice of the stack."""
        rows = expert.T if self.transposed else expert
        if self.half is None:
            return rows
        size = len(rows) // 2
        return rows[self.half :: 2] if self.alternating else rows[self.half * size : (self.half + 1) * size]


def place_of(name: str, family: Family, *, stacked: bool = False) -> Place:
    """`stacked` asks for the [expert, out, in] stacks that some files hold in the place of single experts."""
    place = stack_of(name)
    if place.expert is not None and family.stacked_experts:
        alternating = family.stacked_experts == "alternating"
        return Place(family.stored_name(place.stored), place.expert, place.half, alternating, True)
    return place if place.expert is not None and stacked else Place(family.stored_name(name))


def stack_of(name: str) -> Place:
    """Under our own names, with the experts in [expert, out, in] stacks."""
    if not (expert := _EXPERT.fullmatch(name)):
        return Place(name)
    prefix, number, part, kind = expert.groups()
    stored = (
        prefix + ("down_proj" if part == "down" else "gate_up_proj") + ("_bias" if kind == "bias" else "")
    )
    return Place(stored, int(number), {"gate": 0, "up": 1}.get(part))
