"""Reads the dialects of JUnit XML. Counts come from the cases, since headers are often wrong."""

import math
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from itertools import pairwise, starmap
from operator import attrgetter

from primus_ci import inputs, xmlstream
from primus_ci.junit.report import Case, Report, Wanted
from primus_ci.junit.spool import Spool
from primus_ci.result import InputError

_RANK = {"passed": 0, "skipped": 1, "failed": 2, "error": 3}  # a case with several results takes the worst
_RESULT_TAGS = {"skipped": "skipped", "failure": "failed", "error": "error"}
_ATTEMPT_TAGS = {"flakyFailure", "flakyError", "rerunFailure", "rerunError"}
_OUTPUT_TAGS = {"system-out", "system-err"}
_SUITE_TAGS = {"testsuites", "testsuite"}
_STATUSES = {
    **dict.fromkeys(["skip", "skipped", "disabled", "notrun", "ignored", "pending"], "skipped"),
    **dict.fromkeys(["fail", "failed", "failure"], "failed"),
    **dict.fromkeys(["error", "errored"], "error"),
}
_as_row = attrgetter(*(each.name for each in fields(Case)))
_identity = attrgetter("classname", "name", "file", "line")


def read(file: str, wanted: Wanted) -> Report:
    reader = _Reader(Report(file, wanted))
    try:
        xmlstream.parse(inputs.read_pieces(file), reader)
    except InputError as error:
        return Report(file, wanted, problem=str(error))
    return reader.finish()


@dataclass
class _Suite:
    attributes: dict[str, str]
    pytest: bool = False
    cases: Spool = field(default_factory=Spool)  # its own, without those of the suites inside it
    hashes: "array[int]" = field(default_factory=lambda: array("q"))  # of their identities
    seconds: float = 0.0  # these three add up what is inside it
    tests: int = 0
    failures: int = 0


class _Reader:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._suites = [_Suite({})]
        self._depth = 0
        self._case: Case | None = None
        self._result: dict[str, str] = {}
        self._result_depth = 0  # of the element whose text is being kept, or 0
        self._chunks: list[str] = []
        self._listed = self._listed_failures = self._bad_times = self._subtests = 0

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        self._depth += 1
        tag = xmlstream.local(tag)
        if self._result_depth:
            return
        if tag == "testcase":
            if self._case:
                raise InputError("a <testcase> stands inside another")
            self._case = self._new_case(attributes)
        elif tag in _SUITE_TAGS:
            pytest = self._suites[-1].pytest or attributes.get("name") in ("pytest", "pytest tests")
            self._suites.append(_Suite(attributes, pytest))
        elif self._depth == 1:
            raise InputError(f"this is not a JUnit report: its root is <{tag}>")
        elif tag in _RESULT_TAGS or tag in _ATTEMPT_TAGS or (tag in _OUTPUT_TAGS and self._lacks_details()):
            self._result, self._result_depth = attributes, self._depth

    def text(self, data: str) -> None:
        if self._result_depth:
            self._chunks.append(data)

    def end(self, tag: str) -> None:
        tag = xmlstream.local(tag)
        if self._result_depth == self._depth:
            self._end_result(tag)
        elif self._result_depth:
            self._chunks.append("\n")
        elif tag == "testcase" and self._case:
            self._listed += 1
            self._listed_failures += self._case.failing
            self._suites[-1].cases.append(
                _as_row(self._case), len(self._case.message) + len(self._case.details)
            )
            self._suites[-1].hashes.append(hash(_identity(self._case)))
            self._suites[-1].seconds += self._case.seconds
            self._case = None
        elif tag in _SUITE_TAGS:
            self._end_suite()
        self._depth -= 1

    def finish(self) -> Report:
        report, whole = self._report, self._suites[0]
        for row in whole.cases:
            report.add(Case(*row))
        report.seconds = whole.seconds
        if whole.tests > self._listed:
            report.notes.append(f"declares {whole.tests} tests but lists {self._listed}")
            report.unlisted_tests = max(whole.tests - self._listed - self._subtests, 0)
        if whole.failures and not self._listed_failures and not report.flaky:
            report.unlisted_failure = True
            report.notes.append(f"declares {whole.failures} failed but lists no failure")
        if self._bad_times:
            report.notes.append(f"has times that are not numbers ({self._bad_times}), which are left out")
        return report

    def _lacks_details(self) -> bool:
        return self._case is not None and self._case.failing and not self._case.details

    def _new_case(self, attributes: dict[str, str]) -> Case:
        get, suite = attributes.get, self._suites[-1]
        status = _STATUSES.get(get("status", "").lower()) or _STATUSES.get(get("result", "").lower())
        line = get("line", "")
        return Case(
            get("classname", ""),
            get("name", ""),
            get("file") or suite.attributes.get("file", ""),
            int(line) + suite.pytest if line.isdecimal() else None,  # pytest counts lines from 0
            self._seconds(attributes) or 0.0,
            status or "passed",
        )

    def _end_result(self, tag: str) -> None:
        body = "".join(self._chunks).strip("\n").rstrip()
        message = (
            self._result.get("message") or body.strip().partition("\n")[0] or self._result.get("type", "")
        )
        self._chunks, self._result_depth = [], 0
        case = self._case
        if case is None:
            if tag in ("failure", "error"):  # a suite's set-up failed, outside any case
                name = self._suites[-1].attributes.get("name", "")
                self._report.add(Case(name, "(suite)", "", None, 0.0, "error", message, body))
                self._listed_failures += 1
            return
        if tag in _RESULT_TAGS:
            case.outcome = max(case.outcome, _RESULT_TAGS[tag], key=_RANK.__getitem__)
        case.attempts += tag in _ATTEMPT_TAGS
        if tag != "skipped":
            case.message = case.message or message
            if not body or (case.details and message not in body):
                body = f"{message}\n{body}".rstrip()
            case.details = f"{case.details}\n\n{body}" if case.details else body

    def _end_suite(self) -> None:
        suite, parent = self._suites.pop(), self._suites[-1]

        def declared(key: str) -> int:
            value = suite.attributes.get(key, "")
            return int(value) if value.isdecimal() else 0

        # pytest-rerunfailures writes each failed attempt as a pass, and leaves it out of the header's count.
        blank_retries = suite.pytest and 0 < declared("tests") < len(suite.hashes)
        for case in _merge_attempts(suite, blank_retries):
            self._report.add(case)
        suite.cases.close()
        # pytest counts each subtest in the header, and lists only the test that holds it.
        if suite.pytest and suite.hashes and {"hostname", "timestamp"} <= suite.attributes.keys():
            self._subtests += max(declared("tests") - len(suite.hashes), 0)
        # A suite's own time is wall time, which the sum of cases overstates when they ran in parallel.
        parent.seconds += self._seconds(suite.attributes) or suite.seconds
        parent.tests += max(declared("tests"), suite.tests)
        parent.failures += max(declared("failures") + declared("errors"), suite.failures)

    def _seconds(self, attributes: dict[str, str]) -> float | None:
        if not (text := attributes.get("time")):
            return None
        if "," in text:
            # "1,234.5" from Surefire; "0,5" and "1.234,5" from locales with a decimal comma.
            text = re.sub(r"[.,](?=.*[.,])", "", text).replace(",", ".")
        try:
            seconds = float(text.removesuffix("s"))
        except ValueError:
            seconds = math.nan
        if math.isfinite(seconds):
            return max(seconds, 0.0)
        self._bad_times += 1
        return None


def _merge_attempts(suite: _Suite, blank_retries: bool) -> Iterator[Case]:
    """Make one case of those that are attempts at the same test."""
    repeated = {one for one, other in pairwise(sorted(suite.hashes)) if one == other}
    merged: dict[int, Case] = {}
    latest: dict[tuple[str, str, str, int | None], Case] = {}
    for index, row in enumerate(suite.cases if repeated else ()):
        if suite.hashes[index] not in repeated:
            continue
        key = _identity(case := Case(*row))
        # Jest and its like fill in no class of its own, and allow two tests one title.
        earlier = latest.get(key) if case.name and case.classname not in ("", case.name) else None
        if earlier is None or not (earlier.failing or (blank_retries and earlier.outcome == "passed")):
            latest[key] = merged[index] = case
            continue
        earlier.retry_inferred = earlier.failing
        if not (earlier.failing and case.outcome == "skipped"):
            earlier.outcome = case.outcome
        earlier.attempts += case.attempts
        earlier.seconds += case.seconds
        earlier.message = earlier.message or case.message
        earlier.details = "\n\n".join(filter(None, [earlier.details, case.details]))
    for index, case in enumerate(starmap(Case, suite.cases)):
        if index in merged or suite.hashes[index] not in repeated:
            yield merged.get(index, case)
