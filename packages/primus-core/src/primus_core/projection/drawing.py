"""A simulated step as an SVG picture, or as a trace for Perfetto and chrome://tracing."""

import json
import math
from html import escape

from primus_core.projection.simulator import Timeline

_NAMES = {"F": "forward", "B": "input gradient", "W": "weight gradient", "BW": "backward"}
# For a rank's even and odd chunks. Told apart with any kind of colour vision.
_FILLS = {
    "F": ("#0072b2", "#56a9dc"),
    "B": ("#c45500", "#eb9448"),
    "BW": ("#c45500", "#eb9448"),
    "W": ("#00805d", "#4dbb9d"),
}
_LEFT, _TOP, _ROW, _WIDTH = 64, 64, 28, 1200


def chrome_trace(timeline: Timeline) -> str:
    """Times count as seconds."""
    events: list[dict[str, object]] = []
    for rank, spans in enumerate(timeline.ranks):
        place = {"pid": 0, "tid": rank}
        events.append({"ph": "M", "name": "thread_name", "args": {"name": f"rank {rank}"}, **place})
        events += [
            {
                "ph": "X",
                "name": f"{span.kind}{span.micro_batch}",
                "cat": _NAMES[span.kind],
                "ts": span.start * 1e6,
                "dur": (span.end - span.start) * 1e6,
                "args": {"stage": span.stage, "micro_batch": span.micro_batch},
                **place,
            }
            for span in spans
        ]
    return json.dumps({"traceEvents": events})


def svg(timeline: Timeline, title: str, unit: str) -> str:
    scale, bottom = _WIDTH / timeline.step_time, _TOP + _ROW * len(timeline.ranks)
    width, height = _LEFT + _WIDTH + 32, bottom + 32
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'height="{height}" font-family="sans-serif" font-size="12">',
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
        f'<text x="{_LEFT}" y="22" font-size="15" font-weight="bold">{escape(title)}</text>',
        *_legend(timeline),
    ]
    for rank, spans in enumerate(timeline.ranks):
        y, stages = _TOP + rank * _ROW, timeline.schedule.stages(rank)
        parts.append(f'<text x="{_LEFT - 8}" y="{y + 16}" text-anchor="end">rank {rank}</text>')
        parts.append(f'<rect x="{_LEFT}" y="{y}" width="{_WIDTH}" height="{_ROW - 4}" fill="#e8e8e8"/>')
        for span in spans:
            x, length = _LEFT + span.start * scale, (span.end - span.start) * scale
            odd = stages.index(span.stage) % 2
            parts.append(
                f'<rect x="{x:.2f}" y="{y}" width="{length - min(0.6, length / 8):.2f}" height="{_ROW - 4}" '
                f'fill="{_FILLS[span.kind][odd]}"><title>{_NAMES[span.kind]} of micro-batch '
                f"{span.micro_batch}, stage {span.stage}</title></rect>"
            )
            if length > 6 * len(str(span.micro_batch)) + 2:
                parts.append(
                    f'<text x="{x + length / 2:.2f}" y="{y + 16}" text-anchor="middle" font-size="10" '
                    f'fill="{"#000" if odd else "#fff"}">{span.micro_batch}</text>'
                )
    for tick in _ticks(timeline.step_time):
        x = _LEFT + tick * scale
        parts.append(f'<path d="M{x:.2f} {bottom - 2}v6" stroke="#000"/>')
        parts.append(f'<text x="{x:.2f}" y="{bottom + 18}" text-anchor="middle">{tick:g}{unit}</text>')
    return "\n".join([*parts, "</svg>\n"])


def _legend(timeline: Timeline) -> list[str]:
    kinds = dict.fromkeys(span.kind for span in timeline.ranks[0])
    entries = [(_NAMES[kind], _FILLS[kind][0]) for kind in kinds] + [("idle", "#e8e8e8")]
    parts = [
        f'<rect x="{_LEFT + 130 * n}" y="36" width="12" height="12" fill="{fill}"/>'
        f'<text x="{_LEFT + 130 * n + 18}" y="46">{name}</text>'
        for n, (name, fill) in enumerate(entries)
    ]
    if timeline.schedule.chunks > 1:
        x = _LEFT + 130 * len(entries)
        parts.append(f'<text x="{x}" y="46">Lighter: every second virtual stage.</text>')
    return parts


def _ticks(end: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10(end / 10))
    gap = next(power * times for times in (1, 2, 5, 10) if end / (power * times) <= 12)
    return [gap * n for n in range(int(end / gap) + 1)]
