"""Turns coverage reports into a summary and JSON."""

import re
from argparse import Namespace
from collections import Counter, defaultdict
from pathlib import Path

from primus_ci import config, inputs
from primus_ci import markdown as md
from primus_ci.checkout import Checkout
from primus_ci.coverage import paths
from primus_ci.coverage.changed import changed_lines, spans
from primus_ci.coverage.readers import CoverageReport, Files, read
from primus_ci.coverage.rows import Row, Table, figures
from primus_ci.result import InputError, Result

_MARKS = {"good": "🟢", "fair": "🟡", "poor": "🔴"}


def run(args: Namespace) -> Result:
    if args.fail_under_changed is not None and args.changed is None:
        raise InputError("--fail-under-changed needs --changed RANGE")
    settings, checkout = config.load().coverage, Checkout()
    labelled = _read_labelled(args.files)
    current = [report for reports in labelled.values() for report in reports]
    earlier = [read(file) for file in inputs.expand(args.baseline)]
    names = paths.Names(checkout, current + earlier)
    union, baseline = names.union(current), names.union(earlier)
    columns = {label: names.union(reports) for label, reports in labelled.items()}
    table = Table(union, columns, baseline, paths.place(union | baseline, checkout.root), settings)
    total, packages = table.total(), table.packages()
    rows = [row for package in packages for row in [package, *package["subpackages"]]]
    notes = [note for report in current for note in report.notes] + _notes(table, rows, checkout.root)
    good, fair = settings.tiers
    headline = f"{_percent(total['percent'])} of {md.plural(total['lines'], 'line')}"

    parts = [
        f"## {_MARKS[total['tier']]} Coverage: {headline}",
        _table(total, rows, compare=bool(earlier)),
        f"🟢 from {good:g}%, 🟡 from {fair:g}%, 🔴 below. Loose files count toward the totals.",
        *md.warnings(notes),
    ]
    data: Row = {**total, "packages": packages, "changed": None, "notes": notes}
    checks = _check("coverage", total, args.fail_under)
    if args.changed is not None:
        changed, unmeasured = changed_lines(checkout.root, args.changed, union)
        files = [
            {"file": path, **figures([lines]), "missing": sorted({*lines.measured} - {*lines.covered})}
            for path, lines in changed.items()
        ]
        data["changed"] = {**figures(changed.values()), "files": files, "unmeasured": unmeasured}
        parts += _changed(data["changed"])
        checks += _check("coverage of the changed lines", data["changed"], args.fail_under_changed)
    parts += [f"❌ **Check failed:** {check}." for check in checks]
    return Result("\n\n".join(parts), data, failed_checks=checks)


def _read_labelled(arguments: list[str]) -> dict[str, list[CoverageReport]]:
    """A file without a label is a column of its own, named by its stem where that is unique."""
    given: dict[str, list[str]] = defaultdict(list)
    for argument in arguments:
        match = None if Path(argument).exists() else re.fullmatch(r"([^=/\\]+)=(.+)", argument)
        given[match[1] if match else ""].append(match[2] if match else argument)
    columns: dict[str, list[CoverageReport]] = defaultdict(list)
    for label, patterns in given.items():
        files = inputs.expand(patterns)
        stems = Counter([*(Path(file).stem for file in files), *given])
        for file in files:
            columns[label or (Path(file).stem if stems[Path(file).stem] == 1 else file)].append(read(file))
    return columns


def _notes(table: Table, rows: list[Row], root: Path) -> list[str]:
    notes = []
    seen = Counter(path for files in table.columns.values() for path in files)
    sides: dict[str, Files] = table.columns if len(table.columns) > 1 else {}
    if apart := [label for label, files in sides.items() if all(seen[path] == 1 for path in files)]:
        notes.append(f"No other column has a file of {_some(apart)}. If one should, their paths differ.")
    if table.baseline and table.baseline.keys().isdisjoint(table.union):
        notes.append("The baseline has none of these files. If it should, their paths differ.")
    if absent := paths.unreported(table.union, root):
        notes.append(f"In a measured package but in no report, so not counted: {_some(absent)}.")
    configured = {*table.config.priority, *table.config.notes}
    if unknown := sorted(configured - {row["name"] for row in rows}):
        notes.append(f"tool.primus-ci.coverage names rows that these reports lack: {_some(unknown)}.")
    return notes


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4:,} more" if len(names) > 4 else "")


def _percent(value: float) -> str:
    """Rounding never claims all or nothing."""
    return f"{value if value in (0, 100) else min(max(value, 0.1), 99.9):.1f}%"


def _table(total: Row, rows: list[Row], *, compare: bool) -> str:
    labels = list(total["columns"]) if len(total["columns"]) > 1 else []
    noted = any(row["note"] for row in rows)

    def cells(row: Row) -> list[str]:
        change = "new" if row["change"] is None else f"{row['change']:+.1f}".replace("-0.0", "+0.0")
        return [
            f"{row['lines']:,}",
            f"{row['covered']:,}",
            *(_percent(row["columns"][label]["percent"]) for label in labels),
            f"{_percent(row['percent'])} {_MARKS[row['tier']]}",
            *[change.replace("+0.0", "0.0")] * compare,
        ]

    def line(row: Row) -> list[str]:
        name = f"**{md.text(row['name'])}**" if "subpackages" in row else f"↳ {md.text(row['name'])}"
        return [name, *cells(row), *[md.wrapped(row["note"] or "")] * noted]

    header = ["Package", "Lines", "Covered", *map(md.text, labels), "Together" if labels else "Coverage"]
    header += ["Change"] * compare
    body = [*map(line, rows), md.bold(["Total", *cells(total), *[""] * noted])]
    return md.table(header + ["Notes"] * noted, body, left=(0, len(header)))


def _changed(changed: Row) -> list[str]:
    if changed["lines"]:
        rows = [
            [
                md.text(row["file"]),
                f"{row['lines']:,}",
                _percent(row["percent"]),
                md.wrapped(spans(set(row["missing"]))),
            ]
            for row in changed["files"]
        ]
        parts = [
            f"### Changed lines: {_percent(changed['percent'])} of {changed['lines']:,}",
            md.table(["File", "Lines", "Coverage", "Not covered"], rows, left=(0, 3)),
        ]
    else:
        parts = ["### Changed lines", "No measured line has changed."]
    if changed["unmeasured"]:
        parts.append(f"Changed, but in no report: {md.text(_some(changed['unmeasured']))}.")
    return parts


def _check(what: str, row: Row, threshold: float | None) -> list[str]:
    if threshold is None or row["percent"] is None or row["percent"] >= threshold:
        return []
    shown = 10_000 * row["covered"] // row["lines"] / 100  # rounded down, to stay under the threshold
    return [f"{what} is {shown:g}% ({row['covered']:,} of {row['lines']:,} lines), under {threshold:g}%"]
