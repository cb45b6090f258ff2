"""The examples of docs/extending.md: a program that trains, and a family and an objective in a user's file."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from harness.chats import chat, write_records
from harness.oracle import assert_follows, open_model, replay
from harness.sources import save_ernie
from harness.tiers import nightly, slow

from primus_core import load_experiment
from primus_core.config import plugins
from primus_core.config.objective import objectives
from primus_core.model.added import added_families

MANUAL = (Path(__file__).parents[1] / "docs/extending.md").read_text()


def forget_plugins():
    """As a new process would find things."""
    for name in plugins._sources:
        sys.modules.pop(name, None)
    for forget in (
        plugins._sources.clear,
        plugins._tasks.clear,
        objectives.cache_clear,
        added_families.cache_clear,
    ):
        forget()


@pytest.fixture(autouse=True)
def _manuals_files(workdir, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for text, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", MANUAL, re.DOTALL):
        Path(name).write_text(text)
    yield
    forget_plugins()


def command(start):
    return re.search(rf"^primus ({start} .*)", MANUAL, re.MULTILINE)[1]


@pytest.mark.e2e
@pytest.mark.nightly
def test_the_manuals_program_trains(train, capsys):
    runpy.run_path("study.py")
    results = re.findall(r"^\S+/runs/(0\.00\d) (\d\.\d+)$", capsys.readouterr().out, re.MULTILINE)
    assert [rate for rate, _ in results] == ["0.001", "0.003"]
    assert float(results[1][1]) < float(results[0][1])


@pytest.mark.e2e
@pytest.mark.parametrize("backend", [slow("megatron"), nightly("titan")])
def test_the_manuals_family_follows_transformers_and_is_exported_as_itself(train, primus, backend):
    save_ernie()
    write_records("corpus.jsonl", [{"text": f"Line {number} of a corpus."} for number in range(200)])
    flags = command("train --plugins ernie.py").removeprefix("train")
    run = train(
        f"{flags} data.tokenizer=bytes train.steps=3 model.preset=null", output="runs/ernie", backend=backend
    )
    assert_follows(run, replay(run))

    forget_plugins()
    refused = primus("export runs/ernie --to tuned")
    assert (refused.code, "ernie" in sys.modules) == (2, False)
    assert refused.err.endswith("If you trust it, add --plugins ernie.py\n")
    assert primus(command("export runs/ernie")).code == 0
    assert type(open_model("tuned")).__name__ == "Ernie4_5ForCausalLM"


@pytest.mark.e2e
@pytest.mark.parametrize("backend", [slow("megatron"), nightly("titan")])
def test_the_manuals_objective_weighs_the_loss_of_sft(train, primus, backend):
    write_records("scored.jsonl", [chat(f"Q{number}", "A") | {"score": 0.25} for number in range(40)])
    same = "data.seq_length=32 train.steps=1 data.held_out=0.2"
    run = train(f"{command('train --plugins weighted.py').removeprefix('train')} {same}", backend=backend)
    plain = train(f"train.task=sft data.files=scored.jsonl {same}", backend=backend)
    assert run.column("unweighted_loss") == pytest.approx(plain.column("loss"), abs=1e-5)
    for field in ("loss", "grad_norm"):
        assert run.column(field) == pytest.approx([plain.column(field)[0] / 4], rel=1e-5)

    forget_plugins()
    assert "add --plugins weighted.py" in primus(f"eval {run.folder}").err
    (found,) = primus(f"eval {run.folder} --plugins weighted.py --json --launch.device cpu").json()
    assert found["unweighted_loss"] == pytest.approx(run.column("unweighted_loss", "eval")[0], abs=1e-5)


def test_a_package_adds_the_same(primus, monkeypatch):
    save_ernie()
    assert "Primus reads" in primus("config check --model.from ernie_model").err
    (info := Path("site/mine-1.dist-info")).mkdir(parents=True)
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    points = "[primus.families]\nernie = ernie:Ernie\n[primus.objectives]\nscored = weighted:WEIGHTED\n"
    (info / "entry_points.txt").write_text(points)
    for name in ("ernie", "weighted"):
        Path(f"{name}.py").rename(f"site/{name}.py")
        monkeypatch.setitem(plugins._sources, name, None)  # so that the module is forgotten
    monkeypatch.syspath_prepend("site")
    objectives.cache_clear()
    added_families.cache_clear()
    experiment = load_experiment(
        {"model.from": "ernie_model", "train.task": "scored", "data.files": "a.jsonl"}
    )
    assert (experiment.model.rope_adjacent, experiment.objective.per_sample) == (True, ("score",))
    forget_plugins()


def test_a_plugin_that_is_edited_is_read_again():
    settings = shlex.split("plugins=weighted.py train.task=weighted data.files=a.jsonl")
    assert load_experiment(None, settings).objective.per_sample == ("score",)
    Path("weighted.py").write_text(Path("weighted.py").read_text().replace("score", "grade"))
    assert load_experiment(None, settings).objective.per_sample == ("grade",)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("lost.py", None, "there is none at lost.py"),
        ("mine.py", "\nundefined", "mine.py:2: NameError"),
        ("mine.py", "def (", "SyntaxError"),
        ("mine.py", "from primus_core import Family", "defines no Objective"),
        ("mine.py", "import primus_core\nSFT = primus_core.Objective()", "sft, which exists already"),
        ("json.py", "", "has the name of the module"),
        ("my-loss.py", "", "Python cannot import"),
    ],
)
def test_mistakes(primus, name, text, message):
    if text is not None:
        Path(name).write_text(text)
    done = primus(f"config check --plugins {name}")
    sys.modules.pop("mine", None)
    assert (done.code, message in done.err) == (2, True), done.err
