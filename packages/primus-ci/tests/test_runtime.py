import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

TOKEN = "ghs_s3cret"


def stamp(seconds):
    return (
        None if seconds is None else time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(1_700_000_000 + seconds))
    )


def span(name, start, end, conclusion="success"):
    status = {"status": "completed", "conclusion": conclusion}
    if end is None:
        status = {"status": "in_progress", "conclusion": None}
    return {"name": name, "started_at": stamp(start), "completed_at": stamp(end), **status}


def job(number, name, start=0, end=60, conclusion="success", **more):
    return {"id": number, "run_attempt": 1, **span(name, start, end, conclusion), **more}


class Server(HTTPServer):
    """Serves `jobs` by GitHub's rules for pages and attempts, after any replies queued in `faults`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.jobs, self.faults, self.requests = [job(1, "build")], [], []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def reply(self, path):
        if self.faults:
            return self.faults.pop(0)
        url = urlsplit(path)
        if url.path != "/api/v3/repos/o/r/actions/runs/7/jobs":
            return 404, {}, {"message": "Not Found"}
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        last = max(job["run_attempt"] for job in self.jobs)
        jobs = [job for job in self.jobs if query.get("filter") == "all" or job["run_attempt"] == last]
        size, page = min(int(query.get("per_page", 30)), 100), int(query.get("page", 1))
        here = f"{self.url}{path.partition('&page=')[0]}&page="
        link = f'<{here}1>; rel="first"' + f', <{here}{page + 1}>; rel="next"' * (page * size < len(jobs))
        return 200, {"Link": link}, {"total_count": len(jobs), "jobs": jobs[(page - 1) * size : page * size]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.headers)
        status, headers, body = self.server.reply(self.path)
        if status:  # otherwise, hang up
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def api(monkeypatch):
    with Server() as server:
        monkeypatch.setenv("GITHUB_API_URL", f"{server.url}/api/v3/")
        monkeypatch.setenv("GITHUB_REPOSITORY", "o/r")
        monkeypatch.setenv("GITHUB_RUN_ID", "7")
        monkeypatch.setenv("GITHUB_TOKEN", TOKEN)
        server.waits = []
        monkeypatch.setattr(time, "sleep", server.waits.append)
        yield server


def names(done):
    return [job["name"] for job in done.json["jobs"]]


def test_every_page_is_read_and_the_right_job_found(ci, api, monkeypatch):
    api.jobs = [job(i, f"test ({i})", runner_name="r") for i in range(1, 250)]
    api.jobs += [job(250, "test"), job(251, "call / Renamed (x, y)", end=None, runner_name="r")]
    assert len(names(ci("runtime", "--json"))) == 251
    assert [headers["Authorization"] for headers in api.requests] == [f"Bearer {TOKEN}"] * 3
    assert names(ci("runtime", "--json", "--job", "test (24)", "--job", "249")) == ["test (24)", "test (249)"]
    assert names(ci("runtime", "--json", "--job", "test")) == ["test"]
    assert names(ci("runtime", "--json", "--job", "Renamed")) == ["call / Renamed (x, y)"]
    monkeypatch.setenv("RUNNER_NAME", "r")
    [current] = ci("runtime", "--json", "--this-job").json["jobs"]
    assert (current["id"], current["seconds"]) == (251, pytest.approx(time.time() - 1_700_000_000, abs=60))
    assert "did you mean 'test'" in ci("runtime", "--job", "tset").err


def test_a_rerun_counts_each_job_once(ci, api):
    api.jobs = [
        job(1, "lint", 0, 10),
        job(2, "docs", 0, 20),
        job(3, "test", 0, 30, "failure"),
        job(4, "e2e (${{ matrix.x }})", 31, 30, "skipped"),
        job(5, "docs", 0, 20, run_attempt=2),
        job(6, "test", 5000, 5040, run_attempt=2),
        job(7, "e2e (a)", 5040, 5090, run_attempt=2),
    ]
    data = ci("runtime", "--json").json
    expected = [("lint", 1, 10), ("docs", 1, 20), ("test", 2, 40), ("e2e (a)", 2, 50)]
    assert [(job["name"], job["attempt"], job["seconds"]) for job in data["jobs"]] == expected
    assert (data["wall_seconds"], data["job_seconds"]) == (90, 120)
    assert [job["seconds"] for job in ci("runtime", "--json", "--attempt", "1").json["jobs"]] == [
        10,
        20,
        30,
        None,
    ]
    assert "no attempt 3" in ci("runtime", "--attempt", "3").err


def test_steps_and_the_time_outside_them(ci):
    offset = {"started_at": "2020-01-20T09:00:00.000-08:00", "completed_at": "2020-01-20T18:00:00Z"}
    steps = [span("Set up", 10, 15), span("a|b", 0, 0) | offset, span("Never", None, 0, "skipped")]
    reply = json.dumps(
        {"total_count": 1, "jobs": [job(1, "build", 10, 3735, created_at=stamp(0), steps=steps)]}
    )
    [build] = ci("runtime", "-", "--json", stdin=reply).json["jobs"]
    assert [step["seconds"] for step in build["steps"]] == [5, 3600, None]
    assert (build["queued_seconds"], build["outside_steps_seconds"]) == (10, 120)
    shown = ci("runtime", "-", stdin=reply).out
    assert all(text in shown for text in ["1h 2m 5s", r"a\|b", "97%", "outside any step", "2m 0s"])


def test_saved_replies(ci):
    pages = [{"total_count": 2, "jobs": [job(n, "same name")]} for n in (1, 2)]
    for text in ["".join(map(json.dumps, pages)), json.dumps(pages), json.dumps([*pages, pages[0]])]:
        data = ci("runtime", "-", "--json", stdin=text).json
        assert (data["job_seconds"], data["notes"]) == (120, [])
    assert "Only 1 of the run's 2 jobs" in ci("runtime", "-", stdin=json.dumps(pages[0])).out
    for text, cause in [
        ('{"jobs": [', "cut short"),
        ('{"message": "Bad credentials"}', "Bad credentials"),
        ('{"jobs": []}', "no jobs"),
        ('{"name": "a", "started_at": "noon"}', "malformed"),
    ]:
        done = ci("runtime", "-", stdin=text)
        assert done.status == 2
        assert cause in done.err


@pytest.mark.parametrize(
    ("faults", "waits"),
    [
        ([(502, {}, {}), (None, {}, {}), (500, {}, {})], [1, 2, 4]),
        ([(200, {"Content-Length": "999"}, {})], [1]),
        ([(429, {"Retry-After": "7"}, {})], [7]),
        ([(403, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "1030"}, {})], [31]),
        ([(403, {}, {"message": "You have exceeded a secondary rate limit"})] * 2, [60, 120]),
        ([(301, {"Location": "/api/v3/repos/o/r/actions/runs/7/jobs"}, {})], []),
    ],
)
def test_it_waits_as_asked_and_recovers(ci, api, monkeypatch, faults, waits):
    monkeypatch.setattr(time, "time", lambda: 1000)
    api.faults = list(faults)
    assert names(ci("runtime", "--json")) == ["build"]
    assert api.waits == waits


@pytest.mark.parametrize(
    ("fault", "requests", "cause"),
    [
        ((401, {}, {"message": f"Bad credentials: {TOKEN}"}), 1, "Bad credentials: ***"),
        ((403, {}, {"message": "Resource not accessible"}), 1, "actions: read"),
        ((429, {"Retry-After": "3600"}, {}), 1, "--max-wait"),
        ((500, {}, {"message": TOKEN}), 4, "gave up"),
        ((302, {"Location": "/round"}, {}), 5, "too many"),
        ((200, {"Link": '</round>; rel="next"'}, {"jobs": []}), 2, "circle"),
        ((200, {}, {"message": TOKEN}), 1, "not a reply"),
    ],
)
def test_it_gives_up_without_showing_the_token(ci, api, fault, requests, cause):
    api.faults = [fault] * 9
    done = ci("runtime")
    assert (done.status, len(api.requests)) == (2, requests)
    assert cause in done.err
    assert TOKEN not in done.out + done.err


def test_the_token_goes_to_no_other_host(ci, api, monkeypatch):
    with Server() as other:
        monkeypatch.setenv("http_proxy", other.url)
        monkeypatch.setenv("no_proxy", "")
        for fault in [(302, {"Location": other.url}, {}), (200, {"Link": f'<{other.url}>; rel="next"'}, {})]:
            api.faults = [fault]
            done = ci("runtime")
            assert done.status == 2
            assert "another host" in done.err
        assert other.requests == []


def test_a_malformed_token_is_not_quoted(ci, api, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", f"{TOKEN}\nx")
    done = ci("runtime")
    assert (done.status, api.requests) == (2, [])
    assert TOKEN not in done.err
