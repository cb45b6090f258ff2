"""The HTML page: one file that loads nothing else."""

import base64
import hashlib
import json
import time
from collections.abc import Sequence
from html import escape
from importlib import resources
from typing import Any

from primus_core.events import Event, metrics_of
from primus_core.report.chart import Line, Points, chart, run_style, thinned
from primus_core.report.history import History, Steps
from primus_core.settings.dotted import flatten
from primus_core.terminal import duration

type Runs = dict[str, History]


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
{_summary(runs)}{_remarks(runs)}<div class="charts">{_charts(runs)}</div>
{_settings(runs)}{_kernels(runs)}{_patches(runs)}<script>{script}</script></body></html>
"""


def _summary(runs: Runs) -> str:
    rows = []
    for index, (name, run) in enumerate(runs.items()):
        speed, memory = run.speed(), run.peak_memory
        status = run.ended["status"] if run.ended else "running or killed"
        cells = [
            f"{run.steps[-1]['step']:,} / {run.experiment['train']['steps']:,}" if run.steps else "0",
            *(_loss(events) for events in (run.steps, run.evals)),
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
    numbers = ("steps", "loss", "held-out", "step time", "tokens/s", "TFLOP/s", "MFU", "memory")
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


def _charts(runs: Runs) -> str:
    histories = list(enumerate(runs.values()))

    def lines(field: str, scale: float = 1) -> list[Line]:
        return [Line(index, _points(run.steps, field, scale)) for index, run in histories]

    def with_held_out(title: str, field: str) -> str:
        dots = [Line(index, _held_out(run.evals, field), dots=True) for index, run in histories]
        title += " (dots: held out)" * any(line.points for line in dots)
        return chart(title, lines(field) + dots, from_zero=False)

    events = (each for run in runs.values() for each in (run.steps.columns, *run.evals))
    titles = {"loss": "Loss"} | {name: name for each in events for name in metrics_of(each)}
    return "".join(with_held_out(title, field) for field, title in titles.items()) + "".join(
        chart(title, lines(field, scale), from_zero=True)
        for title, field, scale in (
            ("Gradient norm", "grad_norm", 1),
            ("Learning rate", "lr", 1),
            ("Tokens/s", "tokens_per_second", 1),
            ("TFLOP/s on each rank", "tflops", 1),
            ("Peak memory, GiB", "peak_memory", 2**-30),
        )
    )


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


def _points(steps: Steps, field: str, scale: float) -> Points:
    return [(step, value * scale) for step, value in thinned(steps.curve(field), len(steps))]


def _held_out(evals: list[Event], field: str) -> Points:
    return thinned(((each["step"], each[field]) for each in evals if each.get(field) is not None), len(evals))


def _loss(events: Steps | list[Event]) -> str:
    return "" if not events else "not finite" if events[-1]["loss"] is None else f"{events[-1]['loss']:.4f}"


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))
