"""The HTML page: one file that loads nothing else."""

import base64
import hashlib
import json
import time
from collections.abc import Iterable, Sequence
from html import escape
from importlib import resources
from typing import Any

from primus_core.events import Event, metrics_of
from primus_core.report.chart import Axis, Line, chart, run_style
from primus_core.report.history import Curves, History
from primus_core.settings.dotted import flatten
from primus_core.terminal import count, duration

type Runs = dict[str, History]

_FIGURES = (
    ("Gradient norm", "grad_norm", 1),
    ("Learning rate", "lr", 1),
    ("Tokens/s", "tokens_per_second", 1),
    ("TFLOP/s on each rank", "tflops", 1),
    ("Peak memory, GiB", "peak_memory", 2**-30),
)


def page(runs: Runs) -> str:
    style, script = (
        resources.files(__package__).joinpath(name).read_text() for name in ("page.css", "page.js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    title = escape(next(iter(runs))) if len(runs) == 1 else f"{len(runs)} runs"
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'">
<title>Primus: {title}</title><style>{style}</style></head>
<body><h1>{title}</h1><p class="quiet">Primus report, {_when(time.time())}</p>
{_summary(runs)}{_remarks(runs)}
<p id="axis"><label><input type="radio" name="axis" checked> by step</label>
<label><input type="radio" name="axis" id="by-tokens"> by tokens</label></p>
{_charts(runs, "step")}{_charts(runs, "tokens")}
{_settings(runs)}{_kernels(runs)}{_patches(runs)}<script>{script}</script></body></html>
"""


def _summary(runs: Runs) -> str:
    rows = []
    for index, (name, run) in enumerate(runs.items()):
        speed, memory = run.speed(), run.peak_memory
        status = run.ended["status"] if run.ended else "running or killed"
        cells = [
            f"{run.last_step['step']:,} / {run.planned_steps:,}" if run.last_step else "0",
            count(run.tokens) if run.last_step else "",
            *map(_loss, (run.last_step, run.last_eval)),
            duration(speed.step_seconds) if speed else "",
            f"{speed.tokens_per_second:,.0f}" if speed else "",
            f"{speed.tflops:.3g}" if speed else "",
            f"{speed.mfu:.1%}" if speed and speed.mfu else "",
            f"{memory / 2**30:.1f} GiB" if memory else "",
        ]
        rows.append(
            f'<tr><td><label><input type="checkbox" checked {run_style(index)}> {escape(name)}</label></td>'
            f'<td class="{escape(status.split()[0])}">{escape(status)}</td>'
            f"<td>{escape(run.device or '')}</td>"
            + "".join(f'<td class="number">{cell}</td>' for cell in cells)
            + "</tr>"
        )
    numbers = (
        "steps",
        "tokens so far",
        "loss",
        "held-out",
        "step time",
        "tokens/s",
        "TFLOP/s",
        "MFU",
        "memory",
    )
    header = "<th>run</th><th>status</th><th>device</th>" + "".join(
        f'<th class="number">{n}</th>' for n in numbers
    )
    return f'<div class="wide"><table id="runs"><tr>{header}</tr>{"".join(rows)}</table></div>'


def _remarks(runs: Runs) -> str:
    items = []
    for name, run in runs.items():
        remarks = [f"started {run.attempts} times"] if run.attempts > 1 else []
        if run.ended and run.ended["cause"]:
            remarks.append(run.ended["cause"])
        elif not run.ended and run.last_time:
            remarks.append(f"has recorded no end, and was last heard from at {_when(run.last_time)}")
        items += [f"<li><b>{escape(name)}</b> {escape(text)}</li>" for text in remarks + run.notes]
    return f"<ul>{''.join(items)}</ul>" if items else ""


def _charts(runs: Runs, axis: Axis) -> str:
    histories = list(runs.values())

    def lines(curves: Iterable[Curves], name: str, *, dots: bool = False, scale: float = 1) -> list[Line]:
        return [
            Line(index, [point._replace(value=point.value * scale) for point in each[name].points()], dots)
            for index, each in enumerate(curves)
            if name in each
        ]

    def of_metric(name: str) -> str:
        title = "Loss" if name == "loss" else name
        if not (trained := lines(train, name)):  # as for each of eval.sets
            return chart(f"{title} (held out)", lines(held_out, name), axis, from_zero=False)
        dots = lines(held_out, name, dots=True)
        return chart(title + " (dots: held out)" * bool(dots), trained + dots, axis, from_zero=False)

    train, held_out = [run.train for run in histories], [run.held_out for run in histories]
    metrics = dict.fromkeys(name for curves in (*held_out, *train) for name in metrics_of(curves))
    charts = list(map(of_metric, ("loss", *metrics)))
    charts += [
        chart(title, lines(train, name, scale=scale), axis, from_zero=True) for title, name, scale in _FIGURES
    ]
    for index, (name, run) in enumerate(runs.items()):
        for figure, curves in run.layers.items():
            depths = [(layer, at / max(len(curves) - 1, 1)) for at, layer in enumerate(curves)]
            by_layer = [Line(index, curves[layer[0]].points(), layer=layer) for layer in depths]
            title = f"{name}: " * (len(runs) > 1) + f"{figure} by layer (blue: first, red: last)"
            charts.append(chart(title, by_layer, axis, from_zero=True))
    return f'<div class="charts by-{axis}">{"".join(charts)}</div>'


def _settings(runs: Runs) -> str:
    values = {
        name: flatten(run.experiment | {"versions": run.started["versions"]})
        for name, run in runs.items()
        if run.started
    }
    keys = dict.fromkeys(
        key for each in values.values() for key in each if key != "output" and each[key] != {}
    )
    rows = [[key, *(_text(each.get(key)) for each in values.values())] for key in keys]
    differing = [row for row in rows if len(set(row[1:])) > 1]
    shared = _table(["key", "value"], [row[:2] for row in rows if row not in differing])
    if len(values) < 2:
        return f"<h2>Settings</h2><details><summary>Show all</summary>{shared}</details>"
    table = _table(["key", *values], differing) if differing else "<p>None.</p>"
    folded = f"<details><summary>The settings that they share</summary>{shared}</details>"
    return f"<h2>Settings that differ</h2>{table}{folded}"


def _kernels(runs: Runs) -> str:
    rows = []
    for op in dict.fromkeys(op for run in runs.values() for op, _ in run.kernels):
        chosen = [[each for (name, _), each in run.kernels.items() if name == op] for run in runs.values()]
        why = dict.fromkeys(each["reason"] for events in chosen for each in events)
        rows.append([op, *(", ".join(each["impl"] for each in events) for events in chosen), "; ".join(why)])
    return f"<h2>Kernels</h2>{_table(['op', *runs, 'why'], rows)}" if rows else ""


def _patches(runs: Runs) -> str:
    rows = []
    for patch in dict.fromkeys(patch for run in runs.values() for patch in run.patches):
        events = [run.patches.get(patch) for run in runs.values()]
        why = dict.fromkeys(each["reason"] for each in events if each)
        rows.append(
            [patch, *(each["status"].replace("_", " ") if each else "" for each in events), "; ".join(why)]
        )
    return f"<h2>Patches</h2>{_table(['patch', *runs, 'why'], rows)}" if rows else ""


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    head = "".join(f"<th>{escape(cell)}</th>" for cell in header)
    body = "".join(f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="wide"><table><tr>{head}</tr>{body}</table></div>'


def _loss(event: Event | None) -> str:
    return "" if not event else "not finite" if event["loss"] is None else f"{event['loss']:.4f}"


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))
