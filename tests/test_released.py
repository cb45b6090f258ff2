"""What a release offered or stored keeps working."""

import json
import pickle
import tarfile
from pathlib import Path

import pytest
from harness import surface
from safetensors import safe_open

from primus_core import read_events

RELEASED = Path(__file__).with_name("released")
RUNS = sorted(path.name.removesuffix(".tar.xz") for path in RELEASED.glob("*.tar.xz"))


def unpack(stored):
    """Puts a stored run into the working folder, and returns its backend."""
    with tarfile.open(RELEASED / f"{stored}.tar.xz") as files:
        files.extractall(filter="data")
    return stored.partition("-")[2]


def test_nothing_that_was_offered_is_gone():
    promised = set(surface.FILE.read_text().splitlines())
    assert "flag primus train --dry-run" in promised
    assert sorted(promised - surface.offered()) == []


@pytest.mark.parametrize("stored", RUNS)
def test_a_stored_run_opens(primus, stored):
    backend = unpack(stored)
    assert [event["step"] for event in read_events("run") if event["kind"] == "step"] == [1, 2]
    assert primus("config show run/experiment.yaml --json").json()["backend"] == backend
    assert primus("report run").code == 0


@pytest.mark.e2e
@pytest.mark.parametrize(
    "stored", [pytest.param(each, marks=[pytest.mark.slow] * ("maxtext" in each)) for each in RUNS]
)
def test_a_stored_run_exports_and_resumes(primus, train, stored):
    backend = unpack(stored)
    assert primus("export run --to model").code == 0
    with safe_open("model/model.safetensors", "numpy") as weights:
        assert weights.get_tensor("model.embed_tokens.weight").shape == (257, 8)
    moved = "--data.files corpus.txt --data.cache null --train.steps 4"
    result = train(moved, output="run", backend=backend, file="run/experiment.yaml")
    assert result.column("step") == [3, 4]
    # Step 4 follows an update, so it also needs the optimizer's state and the schedule.
    assert result.column("loss") == pytest.approx(
        json.loads((RELEASED / "losses.json").read_text()), rel=1e-5
    )


class Unwanted:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("command", ["export run --to model", "train run/experiment.yaml --output run"])
def test_a_checkpoints_index_cannot_run_code(primus, command):
    unpack("0.1-titan")
    Path("run/checkpoints/step-2/.metadata").write_bytes(pickle.dumps(Unwanted()))
    result = primus(command)
    assert (result.code, Path("ran").exists()) == (2, False)
    assert "which no checkpoint needs" in result.err
