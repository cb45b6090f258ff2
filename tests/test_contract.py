"""What every adapter promises, checked on each one that is installed, with its real engine."""

import os
import signal
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from harness.commands import events, wait_for
from harness.families import FAMILIES, plain
from harness.oracle import (
    ONE_BF16_STEP,
    assert_follows,
    assert_gradients_match,
    cosine_rate,
    open_model,
    replay,
)
from harness.tiers import BACKENDS, each_backend, nightly, slow

from primus_core.checkpoint.store import complete_checkpoints

# One file for every engine, with warm-up, weight decay, clipping and accumulation all at work.
SHARED = """
data: {tokenizer: bytes, seq_length: 16}
train: {steps: 20, global_batch_size: 8, micro_batch_size: 2, precision: fp32}
optimizer: {lr: 1e-2, min_lr: 1e-3, warmup_steps: 3, weight_decay: 0.5, clip_grad: 1.0}
eval: {every: 8, steps: 2}
launch: {device: cpu}
"""
SHAPE = "model.num_layers=2 model.hidden_size=32 model.ffn_hidden_size=48 model.vocab_size=300"
STARTS = {
    "imported": "model.from=llama",
    "portable": f"model=tiny {SHAPE} model.init_std=0.1",
    # transformers takes its balance loss over the whole batch, so that is off.
    "experts": f"{FAMILIES['qwen3_moe']} {SHAPE} model.init_std=0.1 model.moe.balance_loss=0",
}


@pytest.fixture
def train(train, backend):
    return partial(train, backend=backend)


@pytest.fixture
def shared_file(workdir):
    """Also writes the folder `llama`, which transformers made and Primus has never seen."""
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**shape, num_hidden_layers=2, vocab_size=300, initializer_range=0.1)
    transformers.LlamaForCausalLM(config).save_pretrained("llama")
    Path("shared.yaml").write_text(SHARED)
    return "shared.yaml"


@pytest.mark.e2e
@each_backend(maxtext=nightly)
def test_with_no_file_it_trains_and_records_the_run(train, backend):
    run = train("train.steps=3 train.global_batch_size=2 eval.steps=1 launch.device=cpu", file="")
    (started,) = run.events("run_started")
    assert started["plan"]["backend"] == backend
    assert f"primus-{backend}" in started["versions"]
    assert run.column("step") == [1, 2, 3]
    assert run.column("tokens") == [2 * 128] * 3
    assert min(run.column("seconds")) > 0
    assert min(run.column("peak_memory")) > 2**20
    assert run.column("step", "eval") == run.column("step", "checkpoint") == [3]
    assert run.column("status", "run_ended") == ["ok"]
    assert "never_called" not in run.column("status", "patch")
    assert {"experiment.yaml", "logs", "checkpoints"} <= {path.name for path in run.folder.iterdir()}


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("start", "ranks"),
    [
        ("imported", 1),
        nightly("portable", 2),
        ("experts", 1),
        nightly("experts", 2),
        nightly("imported", 2),
        nightly("portable", 1),
    ],
)
@each_backend(maxtext=nightly)
def test_twenty_steps_and_the_final_weights_equal_transformers(train, primus, shared_file, start, ranks):
    layout = f"parallel.expert={ranks}" if start == "experts" else f"launch.processes={ranks}"
    run = train(f"{STARTS[start]} {layout}", file=shared_file)
    curve = replay(run)
    assert len(curve.loss) == 20
    assert curve.loss[-1] < curve.loss[0] - 1
    assert max(curve.grad_norm) > 1, "clipping never triggered"
    assert_follows(run, curve)
    assert run.column("step", "eval") == [0] * (start == "imported") + [8, 16, 20]

    assert primus(f"export {run.folder} --to exported").code == 0
    exported = open_model("exported").state_dict()
    torch.testing.assert_close(exported, curve.model.state_dict(), atol=1e-4, rtol=0)

    if (start, ranks) == ("imported", 1):
        late = replay(run, rate=lambda step, *rest: cosine_rate(step - 1, *rest))
        for wrong in (late, replay(run, decays=lambda weight: True)):
            assert run.column("loss") != pytest.approx(wrong.loss, abs=1e-3)


@pytest.mark.e2e
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param("model.qkv_bias=true", id="qwen2"),
        nightly(plain("gpt_oss"), id="gpt-oss"),
        nightly("model.tie_embeddings=true parallel.tensor=2", id="tensor"),
        nightly("parallel.shard=weights launch.processes=2 train.global_batch_size=128", id="fsdp"),
        nightly("train.kernels=stock", id="stock"),
    ],
)
@each_backend(megatron=slow, titan=slow, maxtext=nightly)
def test_in_bf16_no_gradient_loses_terms_over_a_long_micro_batch(train, primus, settings):
    """The gradient norm would hardly show it."""
    assert_gradients_match(train(f"{ONE_BF16_STEP} {settings}"), primus)


@pytest.mark.e2e
@pytest.mark.parametrize("ranks", [1, nightly(2)])
@each_backend(maxtext=nightly)
def test_sigterm_saves_and_the_run_goes_on_as_if_unbroken(train, ranks):
    def interrupt():
        wait_for(lambda: len(events("step", "broken")) > 1)
        os.kill(os.getpid(), signal.SIGTERM)  # the launcher runs in this process

    settings = f"optimizer.decay_steps=10 train.deterministic=true launch.processes={ranks}"
    threading.Thread(target=interrupt, daemon=True).start()
    stopped = train(f"{settings} train.steps=100000", output="broken", code=128 + signal.SIGTERM)
    done = stopped.column("step")[-1]
    assert stopped.column("status", "run_ended") == ["interrupted"]
    assert [each.step for each in complete_checkpoints(stopped.folder)] == [done]

    resumed = train(f"{settings} train.steps={done + 3}", output="broken")
    whole = train(f"{settings} train.steps={done + 3}")
    for field in ("step", "loss", "grad_norm", "lr"):
        assert resumed.column(field) == whole.column(field)[done:]
    assert resumed.column("loss", "eval") == whole.column("loss", "eval")


@pytest.mark.e2e
@each_backend(maxtext=nightly)
def test_a_resumed_run_takes_the_last_complete_checkpoint_and_the_files_new_rate(train):
    first = train("train.steps=7 optimizer.schedule=constant checkpoint.every=2 checkpoint.keep=3")
    kept = complete_checkpoints(first.folder)
    assert [each.step for each in kept] == [4, 6, 7]
    (kept[-1].path / "primus.json").unlink()  # as a kill during the save leaves it
    loss = first.column("loss")[-1]

    resumed = train("train.steps=8 optimizer.schedule=constant optimizer.lr=0.03", output=first.folder.name)
    assert resumed.column("step") == [7, 8]
    assert resumed.column("loss")[0] == loss
    assert resumed.column("lr") == pytest.approx([0.03, 0.03])


@pytest.mark.e2e
@pytest.mark.skipif(len(BACKENDS) < 2, reason="needs a second backend")
@each_backend(maxtext=nightly, titan=nightly)
def test_an_export_continues_on_the_next_engine_at_the_same_loss(train, primus, backend):
    tied = "model.tie_embeddings=true"
    first = train(f"{tied} train.steps=5")
    assert primus(f"export {first.folder} --to handed").code == 0
    second = train(
        f"{tied} model.from=handed train.steps=1",
        backend=BACKENDS[(BACKENDS.index(backend) + 1) % len(BACKENDS)],
    )
    assert second.column("loss", "eval")[:1] == pytest.approx(first.column("loss", "eval"), abs=1e-5)
    assert second.column("loss", "eval")[0] < first.column("loss")[0] - 0.5


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ("{backend}.no_such_setting=1", "no_such_setting"),
        ("train.precision=mxfp8", "train.precision"),
        ("parallel.expert=2", "parallel.expert"),
        ("profile.nvtx=true", "profile.nvtx"),
        ("profile.start_step=11", "profile.start_step"),
    ],
)
@each_backend()
def test_what_cannot_be_done_is_refused_by_name_before_anything_starts(train, backend, mistake, named):
    run = train(mistake.format(backend=backend), code=2)
    assert named in run.err
    assert "Traceback" not in run.err
    assert not run.folder.exists()
