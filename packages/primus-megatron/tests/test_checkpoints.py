"""Saving, resuming and exporting, on the real engine."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from harness.oracle import assert_follows, open_model, replay
from harness.tiers import nightly, slow

from primus_core.checkpoint.store import complete_checkpoints

pytestmark = pytest.mark.e2e

# A fixed end to the decay, so that a shorter run is the start of the longer one.
FIRST_HALF = "optimizer.decay_steps=10 train.steps=5"


@pytest.mark.parametrize(
    "settings",
    [
        "",
        nightly("train.precision=bf16 hidden_dropout=0.1"),
        slow("train.precision=bf16 launch.processes=2"),
        nightly("train.kernels=stock launch.processes=2"),
    ],
)
def test_a_resumed_run_repeats_the_unbroken_one_after_the_data_has_wrapped(train, settings):
    Path("short.txt").write_text("".join(f"{number} " for number in range(100)))  # 18 rows, and 40 are used
    settings += " data.files=short.txt train.deterministic=true"
    whole = train(settings)
    train(f"{settings} {FIRST_HALF}", output="halves")
    resumed = train(settings, output="halves")
    assert resumed.column("step") == [6, 7, 8, 9, 10]
    for field in ("loss", "grad_norm", "lr"):
        assert resumed.column(field) == whole.column(field)[5:]
    assert resumed.column("loss", "eval") == whole.column("loss", "eval")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "launch.processes=2"),
        slow("launch.processes=2", "parallel.tensor=2"),
        slow("parallel.pipeline=2", ""),
        nightly("parallel.shard=none", "parallel.shard=none launch.processes=2 "),
        nightly("parallel.tensor=2", "train.kernels=stock"),
    ],
)
def test_resume_on_another_layout(train, baseline, before, after):
    whole = baseline("model.tie_embeddings=true")
    train(f"model.tie_embeddings=true {before} {FIRST_HALF}", output="halves")
    resumed = train(f"model.tie_embeddings=true {after}", output="halves")
    assert resumed.column("loss") == pytest.approx(whole.column("loss")[5:], abs=1e-4)
    assert resumed.column("grad_norm") == pytest.approx(whole.column("grad_norm")[5:], rel=1e-4)


@pytest.mark.slow
def test_resume_takes_the_files_new_settings_and_says_so(train):
    train("train.steps=2 optimizer.schedule=constant", output="first")

    def continued(settings):
        return train(f"train.steps=5 optimizer.schedule=constant checkpoint.from=first {settings}")

    plain, faster = continued(""), continued("optimizer.lr=0.03 train.global_batch_size=4")
    assert faster.column("lr") == pytest.approx([0.03] * 3)
    assert "optimizer.lr 0.01 -> 0.03" in faster.out
    assert complete_checkpoints(faster.folder)[-1].samples == 2 * 8 + 3 * 4
    for change in ("optimizer.beta1=0.1", "optimizer.weight_decay=9"):
        assert continued(change).column("loss")[-1] != pytest.approx(plain.column("loss")[-1], abs=1e-3)


@pytest.mark.slow
def test_a_save_that_was_cut_short_is_passed_over(train):
    whole = train("checkpoint.every=3 checkpoint.keep=3 eval.every=5", output="run")
    assert [each.step for each in complete_checkpoints(whole.folder)] == [6, 9, 10]
    assert whole.column("step", "eval") == [5, 10]
    losses = whole.column("loss")
    (whole.folder / "checkpoints/iter_0000010/primus.json").unlink()
    for torn in ("iter_0000010/.metadata", "latest_train_state.pt", "latest_checkpointed_iteration.txt"):
        (whole.folder / "checkpoints" / torn).write_bytes(b"")
    assert train(output="run").column("loss") == losses[9:]
    assert "completed earlier" in train(output="run").out


def test_a_folder_with_nothing_complete_starts_from_the_named_weights(train, primus):
    first = train("train.steps=3")
    primus(f"export {first.folder} --to start")
    Path("second/checkpoints/iter_0000002").mkdir(parents=True)
    second = train("model.from=start train.steps=3", output="second")
    assert "holds no complete checkpoint, so this run starts from the weights of start" in second.out
    assert_follows(second, replay(second))


def test_a_missing_step_or_another_model_is_refused_and_nothing_changes(train):
    run = train("train.steps=2", output="run")
    before = (run.folder / "experiment.yaml").read_text()
    assert "has no checkpoint of step 7, only of 2" in train("checkpoint.step=7", output="run", code=2).err
    assert "another model (model.num_layers 2 -> 3)" in train("model.num_layers=3", output="run", code=2).err
    assert (run.folder / "experiment.yaml").read_text() == before


def test_a_diverged_step_stops_the_run_and_is_never_saved(train):
    run = train("optimizer.lr=1e30 optimizer.weight_decay=0 checkpoint.every=1 checkpoint.keep=1", code=1)
    assert "diverged" in run.err
    assert [each.step for each in complete_checkpoints(run.folder)] == [run.column("step")[-1] - 1]


def test_a_run_folder_can_move_and_its_stored_file_resumes_it(train):
    shutil.move(train("train.steps=2").folder, "moved")
    assert train("train.steps=3", output="moved", file="moved/experiment.yaml").column("step") == [3]


@pytest.mark.nightly
def test_an_export_opens_with_its_tokenizer_and_never_overwrites(train, primus):
    run = train("train.precision=bf16 parallel.tensor=2")
    assert primus(f"export {run.folder} --to out").code == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    assert tokenizer.encode("né 🙂") == list("né 🙂".encode())
    assert tokenizer.eos_token_id == 256
    assert open_model("out", "auto").dtype == torch.bfloat16
    assert "not empty" in primus(f"export {run.folder} --to out").err
