"""What is kept of a report: its counts, and the cases that a summary shows."""

import heapq
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

FOLDED = 100  # failures shown in full; the JSON has them all

Location = tuple[str | None, int | None]


@dataclass(slots=True)
class Case:
    classname: str
    name: str
    file: str
    line: int | None
    seconds: float
    outcome: str
    message: str = ""
    details: str = ""
    attempts: int = 1
    retry_inferred: bool = False  # from a repeated name alone, which two different tests could share
    location: Location = (None, None)  # of the failure

    @property
    def title(self) -> str:
        prefix = self.classname if self.classname != self.name else ""
        return "::".join(filter(None, [prefix, self.name])) or "(unnamed)"

    @property
    def failing(self) -> bool:
        return self.outcome in ("failed", "error")

    @property
    def flaky(self) -> bool:
        return self.outcome == "passed" and self.attempts > 1


@dataclass(frozen=True)
class Wanted:
    slowest: int
    locate: Callable[[Case], Location]
    every_cause: bool  # the message and location of each failure, and not only of those that are folded


@dataclass
class Report:
    file: str
    wanted: Wanted
    outcomes: Counter[str] = field(default_factory=Counter)
    failures: list[Case] = field(default_factory=list)
    flaky: list[Case] = field(default_factory=list)
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    unlisted_failure: bool = False  # the report tells of a failure, and no case shows it
    unlisted_tests: int = 0  # declared, with no case to say how they ended
    problem: str | None = None  # why the file could not be read
    _slowest: list[tuple[float, int, Case]] = field(default_factory=list)
    _added: int = 0

    def add(self, case: Case) -> None:
        self.outcomes[case.outcome] += 1
        self._added += 1
        if case.seconds:
            push = heapq.heappush if len(self._slowest) < self.wanted.slowest else heapq.heappushpop
            push(self._slowest, (case.seconds, -self._added, case))
        if case.failing or case.flaky:
            listed = self.failures if case.failing else self.flaky
            listed.append(case)
            if len(listed) <= FOLDED or self.wanted.every_cause:
                case.location = self.wanted.locate(case)
            if len(listed) > FOLDED:
                case.details, case.message = "", case.message * self.wanted.every_cause

    def slowest(self) -> list[Case]:
        return [case for *_, case in sorted(self._slowest, reverse=True)]


def count(reports: list[Report]) -> dict[str, int]:
    """`passed`, `failed`, `errors` and `skipped` add up to `tests`. Flaky tests are among the passed."""
    outcomes = sum((report.outcomes for report in reports), Counter[str]())
    return {
        "tests": outcomes.total(),
        "passed": outcomes["passed"],
        "failed": outcomes["failed"],
        "errors": outcomes["error"],
        "skipped": outcomes["skipped"],
        "flaky": sum(len(report.flaky) for report in reports),
    }
