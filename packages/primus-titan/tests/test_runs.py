"""First weights, checkpoints across layouts, traces and nodes, on the real TorchTitan."""

import gzip
import json
from functools import partial

import numpy as np
import pytest
from harness.commands import curve
from harness.tiers import nightly, slow
from safetensors.numpy import load_file

pytestmark = pytest.mark.e2e

MODEL = "model.qkv_bias=true model.tie_embeddings=true model.num_layers=4"
ZBV = "parallel.pipeline=2 parallel.virtual_stages=2 parallel.schedule=zbv"


@pytest.fixture
def train(train):
    return partial(train, backend="titan")


@pytest.mark.slow
def test_titans_initialiser_gives_each_shard_its_own_values(train, primus):
    run = train("model.init=native launch.processes=2 train.steps=1 optimizer.lr=0 optimizer.min_lr=0")
    assert primus(f"export {run.folder} --to exported").code == 0
    weight = load_file("exported/model.safetensors")["model.layers.0.self_attn.q_proj.weight"]
    first, second = np.split(weight, 2)
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.2
    assert weight.std() == pytest.approx(0.1, rel=0.1), "model.init_std"


def test_a_tied_model_starts_no_worse_than_a_uniform_guess(train, primus):
    still = "train.steps=1 optimizer.lr=0 optimizer.min_lr=0"
    run = train(f"model.init=native model.tie_embeddings=true model.init_std=0.02 {still}")
    assert run.column("loss")[0] < np.log(300) + 0.05
    assert primus(f"export {run.folder} --to exported").code == 0
    embedding = load_file("exported/model.safetensors")["model.embed_tokens.weight"]
    assert embedding.std() == pytest.approx(0.02, rel=0.05)


def test_titans_initialiser_trains(train):
    losses = train(f"{MODEL} model.init=native").column("loss")
    assert losses[-1] < losses[0] - 1


@pytest.mark.parametrize(
    "layouts",
    [
        slow(["parallel.pipeline=2", "launch.processes=2 train.kernels=stock"], id="pipeline-fsdp"),
        nightly(
            ["parallel.tensor=2 train.recompute=full", ZBV, "parallel.pipeline=2"], id="tensor-zbv-pipeline"
        ),
    ],
)
def test_a_checkpoint_resumes_on_another_layout(train, layouts):
    """Each part resumes from the last step of the one before, which TorchTitan would save without moments."""
    common = f"{MODEL} optimizer.decay_steps=10 eval.steps=0"
    unbroken = train(f"{common} train.steps={3 * len(layouts)}")
    parts = []
    for number, layout in enumerate(layouts, 1):
        parts += train(f"{common} {layout} train.steps={3 * number}", output="moved").events("step")
    for field in ("step", "loss", "grad_norm", "lr"):
        assert [event[field] for event in parts] == pytest.approx(unbroken.column(field), abs=1e-4)


def test_a_trace_holds_the_steps_asked_for(train):
    run = train("train.steps=4 eval.steps=0 profile.start_step=2 profile.steps=2")
    with gzip.open(run.folder / "profile" / "trace-rank-0.json.gz") as file:
        names = [event.get("name") for event in json.load(file)["traceEvents"]]
    assert names.count("Optimizer.step#AdamW.step") == 2


@pytest.mark.nightly
def test_two_nodes_meet_without_a_shared_rendezvous_file(train, cli):
    settings = "train.steps=3 eval.steps=1"
    for node in cli.nodes(f"train small.yaml backend=titan output=nodes launch.processes=1 {settings}"):
        node.ends()
    assert curve("nodes") == pytest.approx(train(settings).column("loss"), abs=1e-5)
