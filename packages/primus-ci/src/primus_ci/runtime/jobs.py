"""Jobs and steps as the API describes them, and which of them stand for a run."""

import os
from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from primus_ci.result import InputError, suggest


@dataclass
class Span:
    name: str
    status: str  # the conclusion, once there is one
    start: datetime | None
    end: datetime | None

    @property
    def seconds(self) -> float | None:
        if self.start is None or self.end is None or self.status == "skipped":
            return None
        return max((self.end - self.start).total_seconds(), 0.0)


@dataclass
class WorkflowJob(Span):
    id: int | None
    attempt: int
    runner: str | None
    created: datetime | None
    steps: list[Span]


def parse(reply: Any, now: datetime | None) -> list[WorkflowJob]:
    """A page of jobs, a list of pages or jobs, or one job. What still runs is timed up to `now`."""
    if isinstance(reply, dict) and isinstance(reply.get("jobs"), list):
        reply = reply["jobs"]
    if isinstance(reply, list):
        return [job for item in reply for job in parse(item, now)]
    if not isinstance(reply, dict) or "name" not in reply or "jobs_url" in reply:
        said = f" (it says {reply['message']!r})" if isinstance(reply, dict) and "message" in reply else ""
        raise InputError(f"this is not a reply from .../actions/runs/ID/jobs{said}")
    try:
        return [
            WorkflowJob(
                *_span(reply, now),
                id=int(reply.get("id") or reply.get("databaseId") or 0) or None,
                attempt=int(reply.get("run_attempt") or 1),
                runner=reply.get("runner_name"),
                created=_time(reply, "created"),
                steps=[Span(*_span(step, now)) for step in reply.get("steps") or []],
            )
        ]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"job {reply['name']!r} is malformed: {error}") from error


def _span(item: dict[str, Any], now: datetime | None) -> tuple[str, str, datetime | None, datetime | None]:
    status = str(item.get("conclusion") or item.get("status") or "unknown")
    end = _time(item, "completed") or (now if status == "in_progress" else None)
    return str(item["name"]), status, _time(item, "started"), end


def _time(item: dict[str, Any], event: str) -> datetime | None:
    text = item.get(f"{event}_at") or item.get(f"{event}At")  # the second is `gh run view --json jobs`
    if not text or text.startswith("0001"):
        return None
    time = datetime.fromisoformat(text)
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def distinct(jobs: list[WorkflowJob]) -> list[WorkflowJob]:
    """Pages overlap when a job starts between two requests."""
    return list({(job.id or -i, job.attempt, job.name): job for i, job in enumerate(jobs)}.values())


def as_of(jobs: list[WorkflowJob], attempt: int) -> list[WorkflowJob]:
    """Each job's latest execution up to `attempt`: a re-run of failed jobs leaves the others be."""
    by_name = defaultdict(list)
    for job in jobs:
        if job.attempt <= attempt:
            by_name[job.name].append(job)
    standing = []
    for namesakes in by_name.values():
        last = max(job.attempt for job in namesakes)
        for job in [job for job in namesakes if job.attempt == last]:
            # A skipped matrix stands under its unexpanded name, which the re-run's jobs replace.
            if job.status == "skipped" and last < attempt:
                continue
            # A job that is carried over may be listed again, with its old times.
            same = [old for old in namesakes if job.seconds and (old.start, old.end) == (job.start, job.end)]
            standing.append(replace(job, attempt=min(old.attempt for old in same or [job])))
    return sorted(standing, key=lambda job: (job.seconds is None, job.start.timestamp() if job.start else 0))


def named(jobs: list[WorkflowJob], name: str) -> list[WorkflowJob]:
    """By id or full name; else every leg of a matrix, or job of a called workflow, that has this name."""
    found = [job for job in jobs if name in (job.name, str(job.id))] or [
        job for job in jobs if any(name in (part, part.partition(" (")[0]) for part in job.name.split(" / "))
    ]
    if not found:
        raise InputError(f"no job is named {name!r}; {suggest(name, {job.name for job in jobs})}")
    return found


def current(jobs: list[WorkflowJob]) -> WorkflowJob:
    """By its runner. $GITHUB_JOB is the key in the workflow file, which the API doesn't give."""
    runner = os.environ.get("RUNNER_NAME")
    if not runner:
        raise InputError("--this-job needs $RUNNER_NAME, which GitHub Actions sets; elsewhere, use --job")
    found = [job for job in jobs if job.runner == runner and job.status == "in_progress"]
    if len(found) != 1:
        raise InputError(f"{len(found)} jobs are in progress on the runner {runner!r}; name one with --job")
    return found[0]
