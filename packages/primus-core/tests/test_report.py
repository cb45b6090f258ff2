"""`primus report`."""

import json
import statistics
import tracemalloc
from html.parser import HTMLParser
from pathlib import Path

import pytest

from primus_core import load_experiment
from primus_core.events import append_event
from primus_core.report.history import History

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

    def curves(self, title="", axis="step"):
        """Those of every chart whose title starts so, loss first, as places on the axis and values."""
        found, label = [], ""
        for tag, each in self.tags:
            label = each["aria-label"] if tag == "svg" else label
            if tag == "g" and each.get("data-points") and label.startswith(title) and label.endswith(axis):
                found.append({place: value for _, place, value in json.loads(each["data-points"])})
        return found


def attempt(folder, losses, *overrides, resume=0):
    Path(folder).mkdir(parents=True, exist_ok=True)
    plan = {"resume": {"step": resume} if resume else None, "layout": {"world_size": 1}}
    plan["tokens"] = 100 * resume
    plan["experiment"] = load_experiment(None, overrides).to_dict()
    append_event(Path(folder), "run_started", plan=plan, versions={}, hardware={"name": "CPU"})
    same = dict.fromkeys(("grad_norm", "lr", "seconds", "peak_memory", "tokens_per_second", "tflops"), 1.0)
    for step, loss in enumerate(losses, resume + 1):
        append_event(Path(folder), "step", step=step, loss=loss, tokens=100, mfu=None, **same)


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
    assert page.curves("margin") == [{2: -0.5, 3: 0.25}]
    assert {"margin", "Loss (dots: held out)", f"{MARKUP} (held out)"} <= set(page.texts)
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


def test_each_set_and_layer_has_a_curve_by_step_and_by_tokens(primus):
    attempt("a", [9, 8, 7])
    append_event(Path("a"), "eval", step=3, loss=1.0, **{"code/loss": 99.0})
    attempt("a", [], resume=2)
    append_event(Path("a"), "eval", step=2, loss=1.0, **{"code/loss": 5.0, "wiki/loss": 6.0})
    attempt("a", [3, 2], resume=2)
    append_event(
        Path("a"), "layers", step=4, grad_norm={"layers.0": 1, "layers.1": 2}, expert_load={"1": [1, 0]}
    )
    append_event(Path("a"), "eval", step=4, loss=1.0, **{"code/loss": 4.0, "wiki/loss": None})
    assert primus("report a").code == 0
    page = Page()
    assert page.curves("Loss", "tokens") == [{100: 9, 200: 8, 300: 3, 400: 2}]
    assert page.curves("code/loss") + page.curves("wiki/loss") == [{2: 5, 4: 4}, {2: 6}]
    assert page.curves("code/loss", "tokens") == [{200: 5, 400: 4}]
    assert {"layers.0", "layers.1", "peak_expert_load by layer (blue: first, red: last)"} <= set(page.texts)


def long_run(folder, steps):
    attempt(folder, [1])
    path = Path(folder, "events.jsonl")
    first = json.loads(path.read_text().splitlines()[-1])
    with path.open("a") as stream:
        for step in range(2, steps + 1):
            values = {"step": step, "loss": 99.0 if step == 4321 else 2 + step % 7, "seconds": 1 + step % 101}
            stream.write(json.dumps(first | values) + "\n")


def test_a_long_run_keeps_its_spike_its_ends_and_its_median(primus):
    long_run("a", 5000)
    assert primus("report a").code == 0
    (curve,) = Page().curves("Loss")
    assert len(curve) < 1300
    assert {1: 1, 4321: 99, 5000: 4}.items() <= curve.items()
    speed, seconds = History.read(Path("a")).speed(), [1 + step % 101 for step in range(3, 5001)]
    assert speed.step_seconds == pytest.approx(statistics.median(seconds), abs=3)
    assert speed.spread * speed.step_seconds == pytest.approx(statistics.stdev(seconds))


@pytest.mark.slow
def test_memory_does_not_grow_with_the_steps(primus):
    peaks = []
    for steps in (1, 4800, 19200):  # the first is for the imports
        long_run(f"run{steps}", steps)
        tracemalloc.start()
        assert primus(f"report run{steps}").code == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.1 * peaks[1]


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
