"""The example recipe: killed inside each of its phases and resumed on other layouts, it gives the unbroken curve."""

import shutil
from pathlib import Path

import pytest
from harness.commands import events
from harness.stores import s3  # noqa: F401  (a fixture)
from harness.tiers import nightly, slow

from primus_core.checkpoint.store import complete_checkpoints

pytestmark = pytest.mark.e2e

ROOT = Path(__file__).parent.parent
RECIPE = f"{ROOT}/examples/pretraining/recipe.yaml"
KILLS = (7, 23, 39)
KILLING = """
import os, signal
from primus_core.training import Run

report = Run.step

def step(self, number, **values):
    if number == int(os.environ["KILL_AT"]):
        os.kill(os.getpid(), signal.SIGKILL)
    report(self, number, **values)

if "RANK" in os.environ:
    Run.step = step
"""
LAYOUTS = {
    "megatron": ["launch.processes=2", "", "parallel.tensor=2", "parallel.expert=2"],
    "titan": ["", "parallel.pipeline=2", "launch.processes=2", "parallel.context=2"],
    "maxtext": ["", "launch.processes=2", "parallel.tensor=2", "train.micro_batch_size=2"],
}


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
    backend, recipe, monkeypatch
):
    whole = recipe(output="whole")
    assert [each["plan"]["experiment"]["train"]["steps"] for each in events("run_started", "whole")] == [
        10,
        35,
        45,
    ]
    assert [each.step for each in complete_checkpoints(whole.folder)] == [20, 40, 45]
    assert [each["step"] for each in events("layers", "whole")] == [10, 20, 30, 40]
    Path("killing.py").write_text(KILLING)
    for step, layout in zip((*KILLS, 0), LAYOUTS[backend], strict=True):
        monkeypatch.setenv("KILL_AT", str(step))
        killed = recipe(
            f"plugins=killing.py {layout}", output="killed", backend=backend, code=1 if step else 0
        )
        assert killed.column("step")[-1] == (step or 46) - 1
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
