"""The example recipe: killed inside each of its phases and resumed on other layouts, it gives the unbroken curve."""

import os
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from harness.commands import events
from harness.stores import s3  # noqa: F401  (a fixture)
from harness.tiers import nightly, slow

from primus_core.checkpoint.store import complete_checkpoints

pytestmark = pytest.mark.e2e

ROOT = Path(__file__).parent.parent
RECIPE = f"{ROOT}/examples/pretraining/recipe.yaml"
# Where two experts' scores all but tie, another layout's rounding would route the token elsewhere.
EVERY_EXPERT = "model.moe.top_k=4"
KILLS = (7, 23, 39)
KILLING = """
import os, signal
from primus_core import Objective
from primus_core.training import Run

report = Run.step

def step(self, number, **values):
    if number == int(os.environ["KILL_AT"]):
        os.kill(os.getpid(), signal.SIGKILL)
    report(self, number, **values)

Run.step, OBJECTIVE = step, Objective()
"""
LAYOUTS = {
    "megatron": ["launch.processes=2", "", "parallel.tensor=2", "parallel.expert=2"],
    "titan": ["", "parallel.pipeline=2", "launch.processes=2", "parallel.context=2"],
    "maxtext": ["", "launch.processes=2", "parallel.tensor=2", "train.micro_batch_size=2"],
}


def install_killing(monkeypatch):
    """Only the ranks see this package, and they import it as they look for objectives."""
    (info := Path("site/killing-1.dist-info")).mkdir(parents=True)
    (info / "METADATA").write_text("Name: killing\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[primus.objectives]\nkilling = killing:OBJECTIVE\n")
    Path("site/killing.py").write_text(KILLING)
    monkeypatch.setenv("PYTHONPATH", str(info.parent.absolute()), prepend=os.pathsep)


def write_corpus():
    """In the place of the manual, so that an edit to that changes no number here."""
    shutil.copytree(ROOT / "examples/finetuning", "corpus/examples/finetuning")
    Path("corpus/docs").mkdir()
    for name in sorted(topics)[:30]:
        Path(f"corpus/docs/{name}.md").write_text(topics[name])
    Path("corpus/README.md").write_text(topics["while"])
    return str(Path("corpus").absolute())


def curves(folder):
    """The last value that was recorded for each step."""
    fields = {"step": "loss grad_norm lr z_loss router_z_loss total_tokens", "eval": "prose/loss orders/loss"}
    return {
        (name, event["step"]): event[name]
        for kind, names in fields.items()
        for event in events(kind, folder)
        for name in names.split()
    }


@pytest.fixture
def recipe(train):
    return lambda overrides="", **options: train(f"launch.device=cpu {overrides}", file=RECIPE, **options)


@pytest.mark.parametrize("backend", [slow("megatron"), nightly("titan"), nightly("maxtext")])
def test_a_run_killed_in_each_phase_and_resumed_on_other_layouts_gives_the_unbroken_curve(
    backend, recipe, warm_engine, monkeypatch
):
    monkeypatch.setenv("CORPUS", write_corpus())
    whole = recipe(EVERY_EXPERT, output="whole")
    assert [each["plan"]["experiment"]["train"]["steps"] for each in events("run_started", "whole")] == [
        10,
        35,
        45,
    ]
    assert [each.step for each in complete_checkpoints(whole.folder)] == [20, 40, 45]
    assert [each["step"] for each in events("layers", "whole")] == [10, 20, 30, 40]
    warm_engine(backend)  # before its path has the package, or later tests would run with it
    install_killing(monkeypatch)
    for step, layout in zip((*KILLS, 0), LAYOUTS[backend], strict=True):
        monkeypatch.setenv("KILL_AT", str(step))
        killed = recipe(f"{EVERY_EXPERT} {layout}", output="killed", backend=backend, code=1 if step else 0)
        assert (step or 46) - killed.column("step")[-1] in (
            1,
            2,
        )  # the rank that reports may be a step behind
    assert curves("killed") == pytest.approx(curves("whole"), rel=1e-4)


@pytest.mark.nightly
def test_the_recipe_trains_the_same_from_an_object_store(recipe, s3, monkeypatch):  # noqa: F811
    recipe(output="files")
    for name in ("docs", "examples"):
        shutil.copytree(ROOT / name, f"copy/{name}")
    shutil.copy(ROOT / "README.md", "copy")
    s3.put("copy")
    monkeypatch.setenv("CORPUS", "s3://corpus/copy")
    recipe("data.cache=s3://corpus/tokens", output="store")
    assert curves("store") == curves("files")
    assert s3.downloads(".bin")
