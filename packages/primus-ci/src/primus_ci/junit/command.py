"""Turns JUnit reports into a summary, JSON and annotations."""

import heapq
from argparse import Namespace
from typing import Any

from primus_ci import actions, inputs
from primus_ci import markdown as md
from primus_ci.junit.locate import Locator
from primus_ci.junit.reader import read
from primus_ci.junit.report import FOLDED, Case, Report, Wanted, count
from primus_ci.result import Result

_MARKS = {"broken": "❌", "failed": "❌", "empty": "⚠️", "skipped": "⚠️", "passed": "✅"}  # worst first
_ANNOTATED = 10  # GitHub shows no more of one level for a step

_Listed = list[tuple[Report, Case]]


def run(args: Namespace) -> Result:
    wanted = Wanted(args.slowest, Locator(), every_cause=args.json)  # locating is the one costly part
    reports = [read(file, wanted) for file in inputs.expand(args.files)]
    failures = [(report, case) for report in reports for case in report.failures]
    flaky = [(report, case) for report in reports for case in report.flaky]
    timed = ((report, case) for report in reports for case in report.slowest())
    slowest = heapq.nlargest(args.slowest, timed, key=lambda pair: pair[1].seconds)
    totals = _totals(reports)
    rows = [{"file": report.file, **_totals([report]), "problem": report.problem} for report in reports]
    notes = [f"{report.file} {note}" for report in reports for note in report.notes]
    problems = [f"{report.file}: {report.problem}" for report in reports if report.problem]

    parts = [
        f"## {_MARKS[totals['status']]} Tests: {_headline(totals, rows, reports)}",
        _table(totals, rows),
        *md.warnings(problems + notes),
        *_folds("Failures", failures),
        *_folds("Flaky tests", flaky),
        *_slowest(slowest, several=len(reports) > 1),
    ]
    data = {**totals, "reports": rows, "notes": notes}
    if args.json:
        data["failures"] = [_describe(*pair) | _cause(pair[1]) for pair in failures]
        data["flaky_tests"] = [_describe(*pair) | _cause(pair[1]) for pair in flaky]
        data["slowest"] = [_describe(*pair) for pair in slowest]
    result = Result("\n\n".join(parts), data, bad_inputs=problems)
    if args.annotations:
        result.annotations = _annotations("error", failures) + _annotations("warning", flaky)
    if args.check:
        result.failed_checks = _failed_checks(rows, reports, flaky)
    return result


def _totals(reports: list[Report]) -> dict[str, Any]:
    counts = count(reports)
    if any(report.problem for report in reports):
        status = "broken"
    elif (
        counts["failed"]
        or counts["errors"]
        or any(report.unlisted_failure for report in reports)
        or any(report.unlisted_tests and report.outcomes for report in reports)
    ):
        status = "failed"
    elif not all(report.outcomes for report in reports):
        status = "empty"
    else:
        status = "passed" if counts["passed"] else "skipped"
    return {"status": status, **counts, "seconds": round(sum(report.seconds for report in reports), 3)}


def _headline(totals: dict[str, Any], rows: list[dict[str, Any]], reports: list[Report]) -> str:
    broken = sum(row["status"] == "broken" for row in rows)
    empty = sum(not row["tests"] for row in rows) - broken
    unlisted = any(report.unlisted_failure for report in reports) and not totals["failed"] + totals["errors"]
    missing = sum(report.unlisted_tests for report in reports)
    phrases = [
        (broken, f"{md.plural(broken, 'report')} unreadable"),
        (unlisted, "a failure is declared"),
        (missing, f"{missing:,} declared but not listed"),
        (empty, f"{md.plural(empty, 'report')} with no tests"),
        (totals["failed"], f"{totals['failed']:,} failed"),
        (totals["errors"], md.plural(totals["errors"], "error")),
        (
            totals["passed"],
            f"{totals['passed']:,} passed" + f" ({totals['flaky']:,} flaky)" * bool(totals["flaky"]),
        ),
        (totals["skipped"], f"{totals['skipped']:,} skipped"),
    ]
    return ", ".join(phrase for present, phrase in phrases if present)


def _table(totals: dict[str, Any], rows: list[dict[str, Any]]) -> str:
    keys = ["tests", "passed", "failed", "errors", "skipped", "flaky"]

    def figures(row: dict[str, Any]) -> list[str]:
        return [*(f"{row[key]:,}" for key in keys), md.duration(row["seconds"])]

    lines = [
        [f"{_MARKS[row['status']]} {md.text(row['file'])}", *(["?"] * 7 if row["problem"] else figures(row))]
        for row in rows
    ]
    return md.table(["Report", *map(str.title, keys), "Time"], [*lines, md.bold(["Total", *figures(totals)])])


def _folds(heading: str, listed: _Listed) -> list[str]:
    parts = [f"### {heading}"] if listed else []
    for report, case in listed[:FOLDED]:
        cause = md.shorten(case.message.strip().partition("\n")[0], 160)
        if case.flaky:
            cause = f"passed on attempt {case.attempts}"
        details = md.block(md.shorten(case.details, 6000)) if case.details else "It gives no details."
        parts.append(
            md.fold(f"{case.title}: {cause or case.outcome}", f"From {md.text(report.file)}.\n\n{details}")
        )
    if len(listed) > FOLDED:
        parts.append(f"{len(listed) - FOLDED:,} more are not shown. `--json` lists them all.")
    return parts


def _slowest(listed: _Listed, *, several: bool) -> list[str]:
    columns = 3 if several else 2
    rows = [[md.duration(case.seconds), md.text(case.title), md.text(report.file)] for report, case in listed]
    table = md.table(["Time", "Test", "Report"][:columns], [row[:columns] for row in rows], left=(1, 2))
    return ["### Slowest tests", table] if listed else []


def _describe(report: Report, case: Case) -> dict[str, Any]:
    return {
        "report": report.file,
        "name": case.title,
        "outcome": case.outcome,
        "seconds": round(case.seconds, 6),
    }


def _cause(case: Case) -> dict[str, Any]:
    file, line = case.location
    return {"message": case.message, "file": file, "line": line}


def _annotations(level: str, listed: _Listed) -> list[str]:
    lines = []
    for _, case in listed[:_ANNOTATED]:
        file, line = case.location
        message = f"Flaky: passed on attempt {case.attempts}. {case.message}" if case.flaky else case.message
        shown = md.shorten(message.strip(), 2000) or case.outcome
        lines.append(
            actions.annotation(level, shown, file=file, line=line, title=md.shorten(case.title, 200))
        )
    return lines


def _failed_checks(rows: list[dict[str, Any]], reports: list[Report], flaky: _Listed) -> list[str]:
    checks = [f"{each.file} has failures" for each in reports if each.failures or each.unlisted_failure]
    checks += [f"{each.file} declares tests that it does not list" for each in reports if each.unlisted_tests]
    checks += [f"{row['file']} lists no tests" for row in rows if row["status"] == "empty"]
    return checks + [
        f"{case.title} failed and later passed, and {report.file} does not mark that as a retry"
        for report, case in flaky
        if case.retry_inferred
    ]
