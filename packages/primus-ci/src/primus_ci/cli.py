"""The command line. Each command's code is imported only when it runs, to keep start-up short."""

import argparse
import importlib
import io
import json
import os
import sys
from collections.abc import Sequence
from typing import Any

from primus_ci import actions
from primus_ci.config import CADENCES
from primus_ci.result import InputError, Result

SCHEMA = 1


def main(argv: Sequence[str] | None = None) -> int:
    """Run one `primus-ci` command line and return its exit status."""
    try:
        args = _parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        summary = actions.file_named_by("GITHUB_STEP_SUMMARY", "--summary") if args.summary else None
        output = actions.file_named_by("GITHUB_OUTPUT", "--github-output") if args.github_output else None
        result: Result = importlib.import_module(args.module).run(args)
        _show(_json({"schema": SCHEMA, **result.data}) if args.json else result.markdown)
        if summary:
            actions.append_summary(summary, result.markdown)
        if output:
            actions.append_outputs(output, result.outputs)
    except InputError as error:
        print(f"primus-ci: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    # The runner reads workflow commands from both streams, and stdout must stay Markdown or JSON.
    for line in result.annotations:
        print(line, file=sys.stderr)
    for message in result.failed_checks:
        print(f"primus-ci: check failed: {message}", file=sys.stderr)
    for message in result.bad_inputs:
        print(f"primus-ci: error: {message}", file=sys.stderr)
    return 2 if result.bad_inputs else 1 if result.failed_checks else 0


def _json(data: dict[str, Any]) -> str:
    """A line for each field, and for each item of a short list. `indent=` is several times slower."""

    def value(item: Any) -> str:
        if isinstance(item, list) and 0 < len(item) <= 1000:
            return "[\n    " + ",\n    ".join(map(json.dumps, item)) + "\n  ]"
        return json.dumps(item)

    return "{\n" + ",\n".join(f'  "{key}": {value(item)}' for key, item in data.items()) + "\n}"


def _show(text: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    try:
        print(text, flush=True)
    except BrokenPipeError:
        # `| head` has all it wants. The interpreter would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import PackageNotFoundError, version

        try:
            print(f"primus-ci {version('primus-ci')}")
        except PackageNotFoundError:
            print("primus-ci (run from source)")
        parser.exit()


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, got {text!r}")
    return int(text)


def _percent(text: str) -> float:
    number = text.removesuffix("%")
    if not number.replace(".", "", 1).isdecimal() or float(number) > 100:
        raise argparse.ArgumentTypeError(f"expected a percentage from 0 to 100, got {text!r}")
    return float(number)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="primus-ci",
        description="Test selection and CI summaries for any repository.",
        epilog="Exit status: 0 done, 1 a check that you asked for failed, 2 a mistake or unreadable input.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, module: str, job: str, *, outputs: str = "") -> Any:
        sub = commands.add_parser(
            name, help=job, description=f"{job[0].upper()}{job[1:]}.", allow_abbrev=False
        )
        sub.set_defaults(module=f"primus_ci.{module}", github_output=False)
        group = sub.add_argument_group("output")
        group.add_argument("--json", action="store_true", help="print JSON instead of Markdown")
        group.add_argument(
            "--summary", action="store_true", help="append the Markdown to $GITHUB_STEP_SUMMARY"
        )
        if outputs:
            group.add_argument(
                "--github-output", action="store_true", help=f"append {outputs} to $GITHUB_OUTPUT"
            )
        return sub.add_argument

    add = command(
        "select-tests",
        "selection.command",
        "choose the test suites that a change can affect",
        outputs="matrix, groups and any",
    )
    add(
        "range",
        nargs="?",
        metavar="RANGE",
        help="A...B, A..B, or a branch to compare the working tree with "
        "(default: paths on stdin, else the range of the GitHub event)",
    )
    add("--cadence", choices=CADENCES, help="the stage to select for (default: from the GitHub event)")

    add = command("junit", "junit.command", "summarise JUnit XML reports")
    add("files", nargs="+", metavar="FILE", help="a report, a glob, or - for stdin")
    add("--check", action="store_true", help="exit 1 if a test failed or a report lists no tests")
    add("--annotations", action="store_true", help="mark failed and flaky tests at file and line on GitHub")
    add("--slowest", type=_count, default=10, metavar="N", help="slow tests to list (default: 10)")

    add = command("coverage", "coverage.command", "summarise coverage.py JSON, Cobertura and LCOV reports")
    add("files", nargs="+", metavar="[LABEL=]FILE", help="a report or a glob; each label is a column")
    add(
        "--baseline", action="append", default=[], metavar="FILE", help="a report to compare with; repeatable"
    )
    add("--changed", metavar="RANGE", help="also show the coverage of the lines that this git range changes")
    add("--fail-under", type=_percent, metavar="PERCENT", help="exit 1 if total coverage is lower")
    add("--fail-under-changed", type=_percent, metavar="PERCENT", help="likewise for the changed lines")

    add = command("runtime", "runtime.command", "show the time of each job and step of a GitHub Actions run")
    add("files", nargs="*", metavar="FILE", help="saved API replies to read instead of calling the API")
    add("--repo", metavar="OWNER/NAME", help="default: $GITHUB_REPOSITORY")
    add("--run", type=_count, metavar="ID", help="default: $GITHUB_RUN_ID")
    add("--attempt", type=_count, metavar="N", help="show the run as of this attempt (default: the latest)")
    add("--job", action="append", default=[], metavar="NAME", help="only this job, by name or id; repeatable")
    add("--this-job", action="store_true", help="only the job that runs this command")
    add(
        "--max-wait", type=_count, default=120, metavar="SECONDS", help="longest wait to retry (default: 120)"
    )

    add = command("log-dir", "logdir", "print a folder name that is unique to the run", outputs="log-dir")
    add("--create", metavar="PARENT", help="create the folder under PARENT and print its path")
    return parser
