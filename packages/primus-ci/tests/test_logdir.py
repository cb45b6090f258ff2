import re
from datetime import UTC, datetime
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("ref", "payload", "kind"),
    [
        ("refs/pull/12/merge", {}, "pr-12"),
        ("refs/heads/main", {"pull_request": {"number": 5}}, "pr-5"),
        ("refs/heads/gh-readonly-queue/release/1/pr-34-abc", {}, "pr-34"),
        ("refs/heads/main", {}, "main"),
        ("refs/heads/trunk", {"repository": {"default_branch": "trunk"}}, "main"),
        ("refs/tags/main", {}, "tag"),
        ("refs/heads/fix/main", {}, "others"),
    ],
)
def test_the_name_in_a_run(ci, monkeypatch, event, ref, payload, kind):
    event("push", payload)
    monkeypatch.setenv("GITHUB_REF", ref)
    monkeypatch.setenv("GITHUB_SHA", "0123456789" * 4)
    stamp = re.fullmatch(rf"{kind}-(\d{{8}}-\d{{6}})-0123456\n", ci("log-dir").out)[1]
    assert abs((datetime.now(UTC) - datetime.strptime(stamp + "Z", "%Y%m%d-%H%M%S%z")).total_seconds()) < 60


def test_the_name_in_a_checkout(ci, git):
    commit = git.commit()
    assert re.fullmatch(rf"main-.*-{commit[:7]}\n", ci("log-dir").out)
    git("switch", "--detach")
    assert ci("log-dir", "--json").json["kind"] == "others"
    git("tag", "v1")
    assert ci("log-dir", "--json").json["kind"] == "tag"


def test_folders_made_in_the_same_second_differ(ci, monkeypatch):
    monkeypatch.setenv("GITHUB_SHA", "a" * 40)
    made = {ci("log-dir", "--create", "logs/ci").out.strip() for _ in range(3)}
    assert len(made) == 3
    assert made == set(map(str, Path("logs/ci").iterdir()))
