"""Primus removes only what it wrote, and loads only what is whole."""

import os
import shutil
from functools import partial
from pathlib import Path

import pytest
from harness.tiers import nightly

from primus_core.checkpoint.store import complete_checkpoints, read_record

pytestmark = pytest.mark.e2e

SETTINGS = "optimizer.schedule=constant eval.steps=0 checkpoint.every=2"


@pytest.fixture(params=["megatron", "titan", nightly("maxtext")])
def train(train, request):
    return partial(train, backend=request.param, output="run")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_what_the_user_set_aside_stays_and_can_be_used(train, primus):
    first = train(f"{SETTINGS} train.steps=8 checkpoint.keep=0")
    losses, folder = first.column("loss"), first.folder / "checkpoints"
    two, four, six, eight = (each.path for each in complete_checkpoints(first.folder))
    shutil.copytree(two, folder / "best")
    (folder / "milestone").symlink_to(four.name)
    shutil.move(six, "archive")
    six.symlink_to(Path("archive").absolute())
    (eight / "notes.txt").write_text("mine")
    kept = [contents(each) for each in (folder / "best", four, "archive")]

    train(f"{SETTINGS} train.steps=10 checkpoint.keep=1")
    assert [contents(each) for each in (folder / "best", four, "archive")] == kept
    assert not two.exists()
    assert [path.name for path in eight.iterdir()] == ["notes.txt"]
    assert "Exported step 2" in primus("export run/checkpoints/best --to model").out
    branch = train(f"{SETTINGS} train.steps=4 checkpoint.from=run/checkpoints/best", output="branch")
    assert branch.column("loss") == losses[2:4]


@pytest.mark.parametrize("name", ["iter_0000004", "step-4"])
def test_another_tools_checkpoint_is_not_overwritten(train, name):
    Path("run/checkpoints", name).mkdir(parents=True)
    Path("run/checkpoints", name, "weights.pt").write_text("theirs")
    assert f"did not write run/checkpoints/{name}" in train(SETTINGS, code=2).err
    assert list(contents("run/checkpoints").values()) == [b"theirs"]


@pytest.mark.slow
def test_a_damaged_checkpoint_is_refused_with_the_last_good_step(train, primus):
    settings = f"{SETTINGS} launch.processes=2 checkpoint.keep=0"
    first = train(f"{settings} train.steps=4")
    losses, last = first.column("loss"), complete_checkpoints(first.folder)[-1].path
    files = contents(last)
    assert {str(path.relative_to(last)) for path in files} == {"primus.json", *read_record(last)["files"]}
    largest = max(files, key=lambda path: len(files[path]))

    def zero():
        with largest.open("r+b") as stream:
            stream.seek(len(files[largest]) // 3)
            stream.write(bytes(2**14))

    for damage, said in (
        (zero, "has changed since"),
        (partial(os.truncate, largest, 100), "has 100 bytes"),
        (largest.unlink, "is missing"),
    ):
        damage()
        for refused in (primus("export run --to model"), train(f"{settings} train.steps=5", code=2)):
            assert refused.code == 2
            assert f"{largest.relative_to(Path.cwd())} {said}" in refused.err
            assert "The last good step is 2" in refused.err
    last.rename(last.with_name("damaged"))
    assert train(f"{settings} train.steps=4").column("loss") == losses[2:]
