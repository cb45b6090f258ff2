"""`primus preflight`."""

import json
from argparse import Namespace
from collections import Counter
from dataclasses import asdict

from primus_core.cluster.launcher import find_launcher, sized
from primus_core.launch.folder import choose_folder
from primus_core.launch.submit import make_job, runs_elsewhere
from primus_core.loading.load import load_experiment
from primus_core.preflight.check import Check
from primus_core.preflight.survey import survey
from primus_core.report.tables import markdown_table
from primus_core.terminal import print_table


def preflight(arguments: Namespace) -> int:
    experiment = sized(load_experiment(arguments.file, arguments.overrides, backend=arguments.backend))
    if runs_elsewhere(experiment):
        flags = [f"--{name}" for name in ("json", "markdown", "quick", "strict") if getattr(arguments, name)]
        return make_job(experiment, choose_folder(experiment), ["preflight", *flags], attached=True).run()
    launcher = find_launcher(experiment)
    described = any(
        experiment.origin(key) == "command line" for key in ("model.preset", "model.from", "data.files")
    )
    checks = survey(
        experiment, launcher, with_file=bool(arguments.file or described), timed=not arguments.quick
    )
    counts = Counter(check.status for check in checks)
    status = "fail" if counts["fail"] else "warn" if counts["warn"] else "pass"
    # A node that was cut off has only its own findings, which the first node cannot print for it.
    if launcher.index == 0 or any(check.name == "rates" for check in checks):
        _print(arguments, checks, status)
    return int(status == "fail" or (status == "warn" and arguments.strict))


def _print(arguments: Namespace, checks: list[Check], status: str) -> None:
    nodes = {check.node for check in checks if check.node}
    failed = sorted({check.node for check in checks if check.node and check.status == "fail"})
    # What fails everywhere is not mended by leaving nodes out.
    exclude = failed if len(failed) < len(nodes) else []
    if arguments.json:
        found = {
            "version": 1,
            "status": status,
            "exclude": exclude,
            "checks": [asdict(each) for each in checks],
        }
        print(json.dumps(found, indent=2))
        return
    rows = _rows(checks, len(nodes))
    if arguments.markdown:
        print(markdown_table(("status", "check", "node", "found", "remedy"), rows))
    else:
        lines = [(*row[:3], row[3] + (f"\n-> {row[4]}" if row[4] else "")) for row in rows]
        print_table(("status", "check", "node", "found"), lines)
    counts = Counter(check.status for check in checks)
    print(f"\n{counts['pass']} passed, {counts['warn']} warned, {counts['fail']} failed.")
    if exclude:
        print(f"Leave out the nodes that failed with --exclude={','.join(exclude)} (launch.slurm.exclude).")


def _rows(checks: list[Check], nodes: int) -> list[tuple[str, ...]]:
    """One row for all the nodes that pass a check, so that a large cluster's faults stand out."""
    rows: list[tuple[str, ...]] = []
    for name in dict.fromkeys(check.name for check in checks):
        passed = [each for each in checks if each.name == name and each.status == "pass"]
        if len(passed) > 1:
            same = len({each.found for each in passed}) == 1
            found = passed[0].found if same else f"{passed[0].found} (on {passed[0].node})"
            rows.append(("pass", name, "all" if len(passed) == nodes else f"{len(passed)} nodes", found, ""))
        shown = [each for each in checks if each.name == name and (each.status != "pass" or len(passed) == 1)]
        rows += [(each.status, name, each.node or "all", each.found, each.remedy) for each in shown]
    return rows
