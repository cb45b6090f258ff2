"""A line chart as SVG."""

import json
import math
from dataclasses import dataclass
from html import escape
from typing import Literal

from primus_core.report.summaries import Point
from primus_core.terminal import count

type Axis = Literal["step", "tokens"]

_WIDTH, _HEIGHT = 560, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 544, 10, 250


@dataclass(frozen=True)
class Line:
    run: int
    points: list[Point]
    dots: bool = False
    layer: tuple[str, float] | None = None
    """Its name and depth from 0 to 1, where one run has a line for each layer."""


def chart(title: str, lines: list[Line], axis: Axis, *, from_zero: bool) -> str:
    """Nothing, when no run has such values."""
    lines = [line for line in lines if line.points]
    if not lines:
        return ""
    values = [point.value for line in lines for point in line.points]
    last = max(getattr(line.points[-1], axis) for line in lines)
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
        pairs = [(getattr(point, axis), point.value) for point in line.points]
        places = [(x(step), y(value)) for step, value in pairs]
        if line.dots or len(places) == 1:
            shape = "".join(f'<circle cx="{across}" cy="{down}" r="3.5"/>' for across, down in places)
        else:
            shape = f'<polyline points="{" ".join(f"{across},{down}" for across, down in places)}"/>'
        if line.layer:
            name, depth = line.layer
            colour = f"color:hsl({240 * (1 - depth):.0f} 70% 48%)"
            parts.append(
                f'<g data-run="{line.run}" style="{colour}"><title>{escape(name)}</title>{shape}</g>'
            )
            continue
        # For the read-out under the pointer.
        data = "" if line.dots else json.dumps([[x(s), s, float(f"{v:.5g}")] for s, v in pairs])
        parts.append(f'<g {run_style(line.run)} data-points="{data}">{shape}</g>')
    return (
        f'<figure data-axis="{axis}"><figcaption><b>{escape(title)}</b><output></output></figcaption><svg role="img" '
        f'aria-label="{escape(title)} by {axis}" viewBox="0 0 {_WIDTH} {_HEIGHT}">'
        f"{''.join(parts)}</svg></figure>"
    )


def run_style(run: int) -> str:
    """Ten colours, and then the same ones dashed."""
    return f'data-run="{run}" style="color:var(--c{run % 10})" class="{"dashed" if run >= 10 else ""}"'


def _ticks(low: float, high: float) -> list[float]:
    if high - low <= abs(high) * 1e-9:
        high = low + (abs(low) / 10 or 1)
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(each * power for each in (1, 2, 5, 10) if each * power * 5.001 >= high - low)
    return [index * gap for index in range(math.floor(low / gap), math.ceil(high / gap - 1e-9) + 1)]


def _label(value: float) -> str:
    return count(value) if value >= 1e4 else f"{value:.1e}" if 0 < value < 1e-4 else f"{value:.5g}"
