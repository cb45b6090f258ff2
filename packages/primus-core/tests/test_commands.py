"""What the commands print."""

import resource
import subprocess
import sys
from pathlib import Path

import pytest


def test_check_states_the_smallest_world(primus):
    found = primus("config check --model llama3.1_70B parallel.tensor=8 parallel.pipeline=4 --json").json()
    assert found["smallest_world_size"] == 32


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("parallel.tensor=3", "The nearest that does is 2"),
        ("parallel.tensor=2 launch.processes=3", "needs a multiple of 2 ranks"),
        ("train.micro_batch_size=5", "The nearest global batch that works is 15"),
        ("parallel.expert=2", "no experts"),
        ("missing.yaml", "missing.yaml: cannot read this file"),
    ],
)
def test_a_mistake_exits_2_with_no_traceback(primus, overrides, message):
    result = primus(f"config check {overrides}")
    assert result.code == 2
    assert message in result.err
    assert "Traceback" not in result.err


def test_a_file_may_follow_its_overrides(primus):
    Path("lr=1.yaml").write_text("optimizer: {lr: 1}")
    shown = primus("config show --train.steps 5 lr=1.yaml --json").json()
    assert (shown["train"]["steps"], shown["optimizer"]["lr"]) == (5, 1)


def test_explain_gives_the_origin_and_what_it_replaced(primus):
    Path("exp.yaml").write_text("\ntrain: {steps: 7}\nenv: {MY_TOKEN: old}")
    assert (
        "command line, over 7 (exp.yaml:2)"
        in primus("config explain exp.yaml train.steps --train.steps 5").out
    )
    assert primus("config explain optimizer.lr --json").json()[0]["value"] == 3e-3
    out = primus("config explain exp.yaml env.MY_TOKEN=new").out
    assert "old" not in out.replace("held_out", "")
    assert "new" not in out


def test_another_backends_settings_are_noted(primus):
    Path("exp.yaml").write_text("backend: titan\ntitan: {training: {steps: 1}}")
    notes = primus("config check exp.yaml --json", backend="megatron").json()["notes"]
    assert len(notes) == 2
    assert primus("config check backend=titan", backend="megatron").code == 2


def test_models_lists_presets_beside_the_users_files(primus):
    Path("presets").mkdir()
    Path("presets/mine.yaml").write_text("preset: tiny\ntie_embeddings: true")
    counts = {each["name"]: each["parameters"] for each in primus("models --json").json()}
    assert counts["tiny"] - counts["mine"] == 384 * 128


def test_an_unknown_command_gets_a_suggestion(primus):
    assert "Did you mean train?" in primus("trian").err


@pytest.mark.parametrize("command", ["--help", "models", "config check --manual_gc"])
def test_light_commands_are_quick(primus, command):
    primus("config check --manual_gc")  # caches the engine's schema
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    argv = [sys.executable, "-X", "importtime", "-m", "primus_core", *command.split()]
    done = subprocess.run(argv, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"torch", "numpy", "jax", "megatron", "pyarrow", "huggingface_hub"}
    # Coverage and a busy machine add to the half second that a user sees.
    assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before < 2


def test_check_takes_many_files_and_goes_past_a_bad_one(primus):
    for name, steps in (("a", 1), ("b", "many"), ("c", 3)):
        Path(f"{name}.yaml").write_text(f"train: {{steps: {steps}}}")
    done = primus("config check a.yaml b.yaml c.yaml")
    assert (done.code, done.out.splitlines()[-1]) == (2, "2 of 3 files are valid.")
    assert "b.yaml:1: train.steps: expected a whole number" in done.err
    found = primus("config check a.yaml --train.steps 5 b.yaml --json").json()
    assert [(each["file"], each["error"]) for each in found] == [("a.yaml", None), ("b.yaml", None)]


@pytest.mark.parametrize("backend", ["megatron", "titan", "maxtext"])
def test_patches_refuses_what_train_does(primus, backend):
    listed, trained = (
        primus(f"{verb} train.precision=mxfp8", backend) for verb in ("patches", "train --dry-run")
    )
    assert (listed.code, listed.err) == (2, trained.err)
