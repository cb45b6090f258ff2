"""What a run shows and leaves behind."""

import gzip
import json

import pytest
from harness.families import FAMILIES
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

pytestmark = pytest.mark.e2e


def test_the_console_and_the_events(train):
    run = train("log.every=5 env.MY_TOKEN=s3cret")
    lines = run.out.splitlines()
    assert [line.split()[1] for line in lines if line.startswith("step")] == ["1/10", "5/10", "10/10"]
    assert lines[-1].startswith("Training completed: 10 steps")
    speed = 8 * 8 * 16 / sum(run.column("seconds")[2:])
    assert lines[-1].endswith(f"{speed:,.0f} tokens/s."), "warm-up steps should be left out"
    assert "consumed samples" in (run.folder / "logs/rank-0.log").read_text()
    assert "consumed samples" not in run.out + run.err
    assert run.column("status", "run_ended") == ["ok"]
    assert not [path for path in run.folder.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]


def test_a_run_that_the_engine_ends_early_did_not_succeed(train):
    run = train("exit_interval=4", code=1)
    assert run.column("status", "run_ended") == ["interrupted"]
    assert "resume from step 4" in run.out


@pytest.mark.slow
def test_tensorboard_and_wandb_get_the_same_events(train, monkeypatch):
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(name, value)
    run = train("log.tensorboard=true log.wandb=trial train.steps=3 " + FAMILIES["qwen3_moe"])
    board = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    for name in ("loss", "balance_loss"):
        values = [make_ndarray(each.tensor_proto).item() for each in board.Tensors(f"train/{name}")]
        assert values == pytest.approx(run.column(name))
    assert f"  balance_loss {run.column('balance_loss')[0]:.4g}  " in run.out
    (stored,) = run.folder.glob("wandb/offline-run-*/*.wandb")
    assert all(repr(loss).encode() in stored.read_bytes() for loss in run.column("loss"))


@pytest.mark.slow
def test_a_trace_holds_the_chosen_steps(train):
    run = train("profile.start_step=2 profile.steps=2 train.steps=5")
    events = json.loads(gzip.decompress((run.folder / "profile/trace-rank-0.json.gz").read_bytes()))[
        "traceEvents"
    ]
    assert sum(event["name"] == "_KnownGradients" for event in events) == 2 * 4
