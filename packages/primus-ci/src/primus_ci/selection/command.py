"""Turns a change into a summary, JSON and a job matrix."""

import json
import os
from argparse import Namespace
from typing import Any

from primus_ci import config
from primus_ci import markdown as md
from primus_ci.result import Result
from primus_ci.selection import changes, suites
from primus_ci.selection.select import Decision, Selector
from primus_ci.selection.workspace import Workspace, is_test_module

_EVENT_CADENCES = {
    **dict.fromkeys(["merge_group", "push"], "merge-queue"),
    **dict.fromkeys(["schedule", "workflow_dispatch", "release"], "nightly"),
}


def run(args: Namespace) -> Result:
    settings = config.load()
    cadence = args.cadence or _EVENT_CADENCES.get(os.environ.get("GITHUB_EVENT_NAME", ""), "pull-request")
    whole = cadence == "nightly" and args.range is None  # it takes everything, so it waits for no input
    changed = changes.Changes() if whole else changes.find(settings.root, args.range)
    workspace = Workspace(settings.root)
    found = suites.find(settings, workspace)
    selector = Selector(settings, workspace, found, changed)
    decisions = [selector.decide(suite, cadence) for suite in found]
    chosen = [decision.suite for decision in decisions if decision.selected]

    matrix = [_entry(suite) | suite.matrix for suite in chosen]
    groups: dict[str, dict[str, list[Any]]] = {}
    for entry in matrix:
        groups.setdefault(entry["group"], {"include": []})["include"].append(entry)
    strays = [f for f in workspace.files if is_test_module(f) and not any(suite.holds(f) for suite in found)]
    notes = [f"{md.plural(len(strays), 'test file')} in no suite, such as {path}." for path in strays[:1]]
    data = {
        "cadence": cadence,
        "changed": changed.paths,
        "everything": bool(selector.everything) or cadence == "nightly",
        "selected": [suite.name for suite in chosen],
        "suites": [_entry(d.suite) | {"selected": d.selected, "reasons": d.reasons} for d in decisions],
        "matrix": {"include": matrix},
        "notes": notes,
    }
    outputs = {"matrix": data["matrix"], "groups": groups, "any": bool(chosen)}
    scope = f"{md.plural(len(changed.paths), 'changed path')}, " * (not whole and not changed.unknown)
    parts = [
        f"## Selected {len(chosen)} of {md.plural(len(found), 'suite')} ({scope}{cadence})",
        md.table(["Suite", "Runs", "Why"], map(_row, decisions), left=(0, 1, 2)),
        *md.warnings(notes),
    ]
    return Result("\n\n".join(parts), data, {name: json.dumps(value) for name, value in outputs.items()})


def _entry(suite: suites.Suite) -> dict[str, Any]:
    return {"suite": suite.name, "group": suite.group, "package": suite.package, "tests": suite.tests}


def _row(decision: Decision) -> list[str]:
    more = len(decision.reasons) - 1
    why = md.text(decision.reasons[0]) + f" (and {more:,} more)" * bool(more)
    return [md.text(decision.suite.name), "✅ yes" if decision.selected else "no", why]
