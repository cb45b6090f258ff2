"""A line chart as SVG."""

import itertools
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from html import escape

from primus_core.terminal import count

type Points = list[tuple[int, float]]

_WIDTH, _HEIGHT = 560, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 544, 10, 250
_MOST_POINTS = 1200


@dataclass(frozen=True)
class Line:
    run: int
    points: Points
    dots: bool = False


def chart(title: str, lines: list[Line], *, from_zero: bool) -> str:
    """Nothing, when no run has such values."""
    lines = [line for line in lines if line.points]
    if not lines:
        return ""
    values = [value for line in lines for _, value in line.points]
    last = max(line.points[-1][0] for line in lines)
    levels = _ticks(0 if from_zero else min(values), max(values))
    steps = [step for step in _ticks(0, max(last, 5)) if step <= max(last, 5) and step == int(step)]
    span = max(last, 5)

    def x(step: float) -> float:
        return round(_LEFT + step / span * (_RIGHT - _LEFT), 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (value - levels[0]) / (levels[-1] - levels[0]) * (_BOTTOM - _TOP), 1)

    parts = [
        f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y(level)}" y2="{y(level)}"/>'
        f'<text x="{_LEFT - 8}" y="{y(level) + 4}" text-anchor="end">{_label(level)}</text>'
        for level in levels
    ]
    parts += [f'<text x="{x(s)}" y="{_BOTTOM + 20}" text-anchor="middle">{count(s)}</text>' for s in steps]
    for line in lines:
        places = [(x(step), y(value)) for step, value in line.points]
        if line.dots or len(places) == 1:
            shape = "".join(f'<circle cx="{across}" cy="{down}" r="3.5"/>' for across, down in places)
        else:
            shape = f'<polyline points="{" ".join(f"{across},{down}" for across, down in places)}"/>'
        # For the read-out under the pointer.
        data = "" if line.dots else json.dumps([[x(s), s, float(f"{v:.5g}")] for s, v in line.points])
        parts.append(f'<g {run_style(line.run)} data-points="{data}">{shape}</g>')
    return (
        f'<figure><figcaption><b>{escape(title)}</b><output></output></figcaption><svg role="img" '
        f'aria-label="{escape(title)} by step" viewBox="0 0 {_WIDTH} {_HEIGHT}">'
        f"{''.join(parts)}</svg></figure>"
    )


def run_style(run: int) -> str:
    """Ten colours, and then the same ones dashed."""
    return f'data-run="{run}" style="color:var(--c{run % 10})" class="{"dashed" if run >= 10 else ""}"'


def thinned(points: Iterable[tuple[int, float]], count: int) -> Points:
    """Of at most `count` points. Each stretch keeps its lowest and highest, so that no spike is lost."""
    if count <= _MOST_POINTS:
        return list(points)
    kept, ends = set(), list[tuple[int, float]]()
    for stretch in itertools.batched(points, math.ceil(2 * count / _MOST_POINTS)):
        kept |= {pick(stretch, key=lambda point: point[1]) for pick in (min, max)}
        ends = [ends[0] if ends else stretch[0], stretch[-1]]
    return sorted(kept.union(ends))


def _ticks(low: float, high: float) -> list[float]:
    if high - low <= abs(high) * 1e-9:
        high = low + (abs(low) / 10 or 1)
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(each * power for each in (1, 2, 5, 10) if each * power * 5.001 >= high - low)
    return [index * gap for index in range(math.floor(low / gap), math.ceil(high / gap - 1e-9) + 1)]


def _label(value: float) -> str:
    return count(value) if value >= 1e4 else f"{value:.1e}" if 0 < value < 1e-4 else f"{value:.5g}"
