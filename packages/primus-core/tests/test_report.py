"""`primus report`."""

import json
import tracemalloc
from html.parser import HTMLParser
from pathlib import Path

import pytest

from primus_core import load_experiment
from primus_core.events import append_event
from primus_core.report.chart import thinned

MARKUP = '</td><script>alert(1)</script><img src=x onerror="a">'


class Page(HTMLParser):
    def __init__(self, path="report.html"):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def curves(self):
        """Those of every chart, loss first, as steps and values."""
        points = [each["data-points"] for tag, each in self.tags if tag == "g" and each["data-points"]]
        return [{step: value for _, step, value in json.loads(text)} for text in points]


def attempt(folder, losses, *overrides, resume=0):
    Path(folder).mkdir(parents=True, exist_ok=True)
    plan = {"resume": {"step": resume} if resume else None, "layout": {"world_size": 1}}
    plan["experiment"] = load_experiment(None, overrides).to_dict()
    append_event(Path(folder), "run_started", plan=plan, versions={}, hardware={"name": "CPU"})
    same = dict.fromkeys(("grad_norm", "lr", "seconds", "peak_memory", "tokens_per_second", "tflops"), 1.0)
    for step, loss in enumerate(losses, resume + 1):
        append_event(Path(folder), "step", step=step, loss=loss, mfu=None, **same)


def test_a_restart_replaces_the_steps_that_it_repeats_and_a_live_run_shows(primus):
    attempt("all/a", [9, 8, 7, 6, 5], "optimizer.lr=0.5")
    attempt("all/a", [3, float("nan")], "optimizer.lr=0.5", resume=2)
    attempt("all/b", [4])
    with Path("all/a/events.jsonl").open("a") as stream:
        stream.write('{"kind": "from the future"}\n{"kind": "st')
    assert primus("report all").out == "Wrote report.html, with 2 runs.\n"
    page = Page()
    assert page.curves()[:2] == [{1: 9, 2: 8, 3: 3}, {1: 4}]
    assert {"running or killed", "not finite", " started 2 times"} <= set(page.texts)
    differing = page.texts[page.texts.index("Settings that differ") + 4 :][:4]
    assert differing == ["optimizer.lr", "0.5", "0.003", "The settings that they share"]


def test_each_metric_gets_a_chart_from_the_step_at_which_it_appears(primus):
    attempt("all/a", [9])
    same = dict.fromkeys(("loss", "lr", "seconds", "peak_memory", "tokens_per_second", "tflops"), 1.0)
    for step, margin in ((2, -0.5), (3, 0.25)):
        append_event(Path("all/a"), "step", step=step, tokens=4, margin=margin, **same)
    append_event(Path("all/a"), "eval", step=3, loss=1.0, **{MARKUP: 0.5})
    attempt("all/b", [4])
    assert primus("report all").code == 0
    page = Page()
    assert page.curves()[2] == {2: -0.5, 3: 0.25}
    assert {"margin", f"{MARKUP} (dots: held out)"} <= set(page.texts)
    assert "tokens" not in page.texts


def test_users_text_stays_text_and_the_page_loads_nothing(primus):
    folder = Path('<img src=x onerror="a">')
    attempt(folder, [1, 2], f"env.NCCL_DEBUG={MARKUP}")
    append_event(folder, "kernel", op=MARKUP, impl=MARKUP, reason=MARKUP)
    append_event(folder, "patch", id=MARKUP, status="applied", reason=MARKUP)
    append_event(folder, "run_ended", status="failed", cause=MARKUP)
    assert primus(["report", str(folder)]).code == 0
    page = Page()
    assert sum(MARKUP in text for text in page.texts) == 7
    assert [tag for tag, _ in page.tags if tag in ("script", "img", "link")] == ["script"]
    assert not any({"src", "href", "onerror"} & attributes.keys() for _, attributes in page.tags)


def test_a_long_curve_keeps_its_spike_and_its_ends():
    points = [(step, 99.0 if step == 54321 else 1 + step % 7) for step in range(1, 100_001)]
    kept = thinned(iter(points), len(points))
    assert len(kept) < 1300
    assert {points[0], (54321, 99.0), points[-1]} <= set(kept)


def test_a_long_run_takes_a_few_numbers_of_memory_for_each_step(primus):
    attempt("a", [1])
    assert primus("report a").code == 0  # the imports
    step = json.loads(Path("a/events.jsonl").read_text().splitlines()[-1])
    with Path("a/events.jsonl").open("a") as stream:
        stream.writelines(json.dumps(step | {"step": number}) + "\n" for number in range(2, 20_000))
    tracemalloc.start()
    primus("report a")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(Page().curves()[0]) == 19_999
    assert peak < 200 * 20_000


@pytest.mark.parametrize(
    ("arguments", "message"), [("lost", "not a run folder"), ("a --to a/events.jsonl", "ends in .html")]
)
def test_mistakes(primus, arguments, message):
    attempt("a", [])
    done = primus(f"report {arguments}")
    assert (done.code, message in done.err) == (2, True)
    assert primus("report a").code == 0


@pytest.mark.e2e
def test_a_real_run_that_failed(cli, primus):
    cli("train toy.yaml --output run", TOY_FAULT="raise 0 3").ends(1)
    assert primus("report run --to out/page.html").code == 0
    page = Page("out/page.html")
    assert page.curves()[0] == {1: 0.99, 2: 0.9702}
    assert any("rank 0: ValueError" in text for text in page.texts)
