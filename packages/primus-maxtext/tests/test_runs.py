"""Precisions, resuming, several hosts and failures, on the real MaxText."""

import socket
from pathlib import Path

import pytest
from harness.commands import curve, events
from harness.fixtures import Result
from harness.oracle import assert_follows, open_model, replay
from harness.tiers import nightly

pytestmark = pytest.mark.e2e

EXPERTS = "model.moe.experts=4 model.moe.ffn_hidden_size=48"
SLOW_THIRD_BATCH = """
import time
from primus_core.data.batches import Batches

read = Batches.train
Batches.train = lambda self, rows: (time.sleep(4 * (rows[0] == 16)), read(self, rows))[1]
"""
LATE_SECOND_FIGURES = """
import time
from primus_core.training import Run

report = Run.step
Run.step = lambda self, step, **figures: (time.sleep(4 * (step == 2)), report(self, step, **figures))
"""


@pytest.mark.nightly
def test_a_run_goes_on_with_another_number_of_devices_and_can_be_traced(train):
    whole = train("checkpoint.every=5 parallel.tensor=2 eval.steps=0")
    resumed = train(
        f"checkpoint.from={whole.folder} checkpoint.step=5 launch.processes=4 profile.start_step=7 "
        "checkpoint.enabled=false eval.steps=0"
    )
    assert resumed.column("step") == [6, 7, 8, 9, 10]
    for field in ("loss", "grad_norm", "lr"):
        assert resumed.column(field) == pytest.approx(whole.column(field)[5:], rel=1e-5)
    assert list(resumed.folder.glob("profile/**/*.xplane.pb"))
    assert not resumed.events("checkpoint")


@pytest.mark.nightly
def test_a_data_error_fails_the_run_with_its_cause(train, primus):
    Path("text.txt").write_text("some words to train on\n" * 200)
    (source,) = primus("data prepare small.yaml data.files=text.txt data.cache=tokens --json").json()
    tokens = Path(source["prefix"] + ".bin")
    # Core compares a token with the vocabulary only when a row reads it.
    tokens.write_bytes((999).to_bytes(2, "little") * (tokens.stat().st_size // 2))
    run = train(f"data.files={tokens} eval.steps=0", code=2)
    assert "holds the token 999" in run.err
    assert run.events("training_started")
    assert run.column("status", "run_ended") == ["failed"]


@pytest.mark.nightly
@pytest.mark.parametrize("delay", [SLOW_THIRD_BATCH, LATE_SECOND_FIGURES], ids=["queueing", "figures"])
def test_a_slow_queueing_of_the_next_step_is_not_counted_to_this_one(train, cli, workdir, delay):
    """A GPU takes a step's kernels only as fast as it runs them, and holds figures back. A sleep stands for that."""
    (workdir / "sitecustomize.py").write_text(delay)
    settings = "train.steps=3 eval.steps=0 checkpoint.enabled=false"
    cli(f"train small.yaml --backend maxtext --output run {settings}", PYTHONPATH=workdir).ends(0)
    _, second, third = (event["seconds"] for event in events("step"))
    assert second < 3 < third


def test_maxtexts_own_refusals_are_reported_as_mistakes(train, monkeypatch):
    assert "vocab tiles" in train("num_vocab_tiling=7", code=2).err
    monkeypatch.setenv("M_Z_LOSS_MULTIPLIER", "1")
    assert "M_Z_LOSS_MULTIPLIER" in train(code=2).err


@pytest.mark.parametrize(
    ("settings", "least", "most"),
    [
        nightly(
            "train.precision=bf16 model.tie_embeddings=true ce_bf16_logits_residual=true",
            1e-4,
            0.02,
            id="bf16",
        ),
        nightly("train.precision=fp8", 0.01, 0.15, id="fp8"),
        nightly(
            "train.precision=fp8 quantization=fp8 train.micro_batch_size=8", 0.01, 0.15, id="fp8-delayed"
        ),
        nightly(
            "train.precision=fp8 quantization=nanoo_fp8 train.micro_batch_size=8", 0.01, 0.15, id="fp8-fnuz"
        ),
        nightly("train.precision=bf16 quantization=int8", 0.003, 0.1, id="int8"),
        nightly(f"train.precision=fp8 {EXPERTS} parallel.expert=2", 0.01, 0.15, id="fp8-experts"),
        nightly(
            f"train.precision=fp8 quantization=nanoo_fp8 train.micro_batch_size=8 {EXPERTS} sparse_matmul=false",
            0.01,
            0.15,
            id="fp8-fnuz-experts",
        ),
    ],
)
def test_lower_precisions_are_really_used_and_stay_near_the_curve(train, settings, least, most):
    run = train(f"{settings} eval.steps=0 checkpoint.enabled=false")
    errors = [abs(ours - exact) for ours, exact in zip(run.column("loss"), replay(run).loss, strict=True)]
    assert least < max(errors) < most


@pytest.mark.nightly
@pytest.mark.parametrize("model", ["scan_layers=false", EXPERTS])
def test_rounding_the_weights_once_a_step_keeps_the_curve(train, monkeypatch, model):
    settings = f"{model} train.precision=bf16 train.steps=3 eval.steps=0 checkpoint.enabled=false"
    once = train(settings)
    monkeypatch.setenv("PRIMUS_PATCHES", "lean_loss")
    each_time = train(settings)
    for run, statuses in ((once, ["applied"]), (each_time, ["skipped"])):
        assert [each["status"] for each in run.events("patch") if each["id"] == "round_once"] == statuses
    for name in ("loss", "grad_norm"):
        assert once.column(name) == pytest.approx(each_time.column(name), rel=2e-3)


@pytest.mark.nightly
def test_native_weights_have_the_spread_that_the_file_asks_for(train, primus):
    run = train(
        "model.init=native launch.processes=2 train.steps=1 optimizer.lr=0 optimizer.min_lr=0 eval.steps=0"
    )
    assert primus(f"export {run.folder} --to exported").code == 0
    weights = open_model("exported").state_dict()
    for name, weight in weights.items():
        assert weight.std().item() == pytest.approx(0.1 if weight.ndim == 2 else 0, rel=0.15), name
    first, second = (weights[f"model.layers.{layer}.mlp.up_proj.weight"] for layer in (0, 1))
    assert not first.equal(second)


@pytest.mark.nightly
def test_two_hosts_follow_the_curve_and_stop_together_when_one_is_told_to(train, cli, workdir):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    line = "train small.yaml --backend maxtext --output run --train.steps 100000 --optimizer.decay_steps 10"
    hosts = [
        cli(f"{line} --eval.every 10", NNODES=2, NODE_RANK=node, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        for node in range(2)
    ]
    hosts[0].until(lambda: len(curve()) > 10)
    hosts[1].process.terminate()
    for host in hosts:
        host.ends(143)
    assert [event["step"] for event in events("checkpoint")] == [len(curve())]
    assert events("run_started")[0]["plan"]["layout"]["world_size"] == 2
    assert events("run_started")[0]["plan"]["patches"]["gloo_interface"] is None
    assert ["gloo_interface" in event["never_called"] for event in events("rank_ended")] == [False, False]

    run = Result(0, "", "", workdir / "run")
    alone = train("optimizer.decay_steps=10 checkpoint.enabled=false")
    assert_follows(alone, replay(alone))
    for field in ("loss", "grad_norm"):
        assert run.column(field)[:10] == pytest.approx(alone.column(field), rel=1e-5)
    assert run.column("loss", "eval")[0] == pytest.approx(alone.column("loss", "eval")[0], rel=1e-5)
