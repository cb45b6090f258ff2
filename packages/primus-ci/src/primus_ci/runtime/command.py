"""Turns a run's jobs into a summary and JSON."""

import json
import os
import re
from argparse import Namespace
from datetime import UTC, datetime
from typing import Any

from primus_ci import inputs
from primus_ci import markdown as md
from primus_ci.result import InputError, Result
from primus_ci.runtime import jobs as model
from primus_ci.runtime.jobs import WorkflowJob

_MARKS = {"success": "✅", "failure": "❌", "timed_out": "❌", "cancelled": "🚫", "in_progress": "⏳"}


def run(args: Namespace) -> Result:
    listed, declared = _saved(args) if args.files else _fetched(args)
    listed = model.distinct(listed)
    if not listed:
        raise InputError("the run has no jobs")
    notes = [f"Only {len(listed)} of the run's {declared} jobs are in the reply."] * (declared > len(listed))
    attempts = sorted({job.attempt for job in listed})
    attempt = attempts[-1] if args.attempt is None else args.attempt
    if attempt not in attempts:
        raise InputError(f"there is no attempt {attempt}; the run has {', '.join(map(str, attempts))}")
    jobs = model.as_of(listed, attempt)
    wanted = [job for name in args.job for job in model.named(jobs, name)]
    if args.this_job:
        wanted.append(model.current(jobs))
    jobs = [job for job in jobs if not wanted or job in wanted]

    # Hours may pass between attempts, so the wall time is that of the last one shown.
    timed = [job for job in jobs if job.seconds is not None]
    last = [job for job in timed if job.attempt == max(other.attempt for other in timed)]
    ends = [time for job in last for time in (job.start, job.end) if time]
    data: dict[str, Any] = {
        "attempt": attempt,
        "wall_seconds": (max(ends) - min(ends)).total_seconds() if ends else 0.0,
        "job_seconds": sum(job.seconds or 0.0 for job in jobs),
        "jobs": [_describe(job) for job in jobs],
        "notes": notes,
    }
    return Result("\n\n".join([*_overview(data), *md.warnings(notes), *_steps(data["jobs"])]), data)


def _declared(pages: list[Any]) -> int:
    counts = (page.get("total_count") for page in pages if isinstance(page, dict))
    return max((count for count in counts if isinstance(count, int)), default=0)


def _fetched(args: Namespace) -> tuple[list[WorkflowJob], int]:
    from primus_ci.runtime.api import Api

    repo = args.repo or os.environ.get("GITHUB_REPOSITORY")
    run_id = os.environ.get("GITHUB_RUN_ID") if args.run is None else str(args.run)
    if not repo or not run_id:
        raise InputError("outside GitHub Actions, give --repo and --run, or a saved reply as FILE")
    if not re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", repo, re.ASCII):
        raise InputError(f"the repository is {repo!r}; expected OWNER/NAME")
    if not run_id.isdecimal():
        raise InputError(f"$GITHUB_RUN_ID is {run_id!r}; expected a number")
    # Without filter=all, a re-run may list only the jobs that ran again.
    pages = list(
        Api(args.max_wait).pages(f"/repos/{repo}/actions/runs/{run_id}/jobs?filter=all&per_page=100")
    )
    return model.parse(pages, datetime.now(UTC).replace(microsecond=0)), _declared(pages)


def _saved(args: Namespace) -> tuple[list[WorkflowJob], int]:
    if args.repo or args.run is not None:
        raise InputError("give saved replies or --repo and --run, not both")
    jobs, pages = [], []
    for file in inputs.expand(args.files):
        try:
            text = inputs.read_text(file)
            while text:  # `gh api --paginate` writes one document after another
                page, end = json.JSONDecoder().raw_decode(text)
                jobs += model.parse(page, None)
                pages += page if isinstance(page, list) else [page]
                text = text[end:].lstrip()
        except (ValueError, RecursionError) as error:
            raise InputError(f"{file}: the JSON is broken or cut short: {error}") from error
        except InputError as error:
            raise InputError(f"{file}: {error}") from error
    return jobs, _declared(pages)


def _describe(job: WorkflowJob) -> dict[str, Any]:
    queued = (job.start - job.created).total_seconds() if job.start and job.created else -1
    in_steps = sum(step.seconds or 0.0 for step in job.steps)
    return {
        "id": job.id,
        "name": job.name,
        "status": job.status,
        "attempt": job.attempt,
        "seconds": job.seconds,
        "queued_seconds": queued if queued >= 0 and job.seconds is not None else None,
        "outside_steps_seconds": None if job.seconds is None else max(job.seconds - in_steps, 0.0),
        "steps": [{"name": step.name, "status": step.status, "seconds": step.seconds} for step in job.steps],
    }


def _time(seconds: float | None) -> str:
    return "" if seconds is None else md.duration(seconds)


def _status(status: str) -> str:
    return f"{_MARKS.get(status, '⚪')} {md.text(status.replace('_', ' '))}"


def _overview(data: dict[str, Any]) -> list[str]:
    rerun = data["attempt"] > 1
    rows = [
        [
            md.text(job["name"]),
            _status(job["status"]),
            *[str(job["attempt"])] * rerun,
            _time(job["queued_seconds"]),
            _time(job["seconds"]),
        ]
        for job in data["jobs"]
    ]
    total = md.bold(["Total", "", *[""] * rerun, "", _time(data["job_seconds"])])
    return [
        f"## Runtime: {_time(data['wall_seconds'])} from start to end"
        + f" of attempt {data['attempt']}" * rerun,
        md.table(["Job", "Result", *["Attempt"] * rerun, "Queued", "Time"], [*rows, total], left=(0, 1)),
    ]


def _steps(jobs: list[dict[str, Any]]) -> list[str]:
    parts = []
    for job in filter(lambda job: job["steps"], jobs):
        spans = [(md.text(step["name"]), _status(step["status"]), step["seconds"]) for step in job["steps"]]
        if job["outside_steps_seconds"]:
            spans.append(("*outside any step*", "", job["outside_steps_seconds"]))
        rows = [
            [
                name,
                status,
                _time(seconds),
                f"{seconds / job['seconds']:.0%}" if seconds and job["seconds"] else "",
            ]
            for name, status, seconds in spans
        ]
        table = md.table(["Step", "Result", "Time", "Share"], rows, left=(0, 1))
        parts.append(
            table
            if len(jobs) == 1
            else md.fold(f"{job['name']}: {_time(job['seconds']) or 'running'}", table)
        )
    return parts
