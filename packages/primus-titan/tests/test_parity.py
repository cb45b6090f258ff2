"""The real TorchTitan against transformers in fp64, on one rank and on several."""

from functools import partial

import pytest
from harness.families import LLAMA3, QWEN2, QWEN3
from harness.oracle import assert_follows, replay
from harness.tiers import named, nightly, slow

pytestmark = pytest.mark.e2e

DEEP = "model.num_layers=4 parallel.pipeline=2 parallel.virtual_stages=2"


@pytest.fixture
def train(train):
    return partial(train, backend="titan")


@pytest.mark.parametrize("kernels", ["auto", "stock"])
@pytest.mark.parametrize("model", [LLAMA3, QWEN2, QWEN3], ids=["llama3", "qwen2", "qwen3"])
def test_each_family_follows_the_curve(train, model, kernels):
    run = train(f"{model} train.kernels={kernels}")
    assert_follows(run, replay(run))


LAYOUTS = {
    "fsdp-tied": f"{QWEN2} launch.processes=2",
    # TorchTitan's own DDP halves the gradient.
    "replicas": slow("launch.processes=2 parallel.shard=none"),
    "split-optimizer": nightly(f"{QWEN3} launch.processes=2 parallel.shard=optimizer"),
    "tensor": f"{QWEN3} parallel.tensor=2",
    "tensor-tied-stock": nightly(f"{QWEN2} parallel.tensor=2 train.kernels=stock"),
    # TorchTitan's own pipeline leaves the gradient undivided by the count of tokens.
    "pipeline-tied": f"{QWEN2} parallel.pipeline=2",
    "virtual-stages": slow(DEEP),
    "zb-h1": slow(f"{QWEN3} parallel.pipeline=2 parallel.schedule=zb-h1"),
    "zbv-tied": slow(f"{QWEN2} {DEEP} parallel.schedule=zbv"),
    "context": slow("parallel.context=2"),
    "hsdp": nightly("launch.processes=4 parallel.shard=weights parallel.shard_ranks=2"),
    "fsdp-uneven": nightly("launch.processes=3 train.global_batch_size=6"),
    "tensor-data": nightly(f"{QWEN2} parallel.tensor=2 launch.processes=4"),
    "tensor-pipeline": nightly(f"{QWEN2} parallel.tensor=2 parallel.pipeline=2 parallel.schedule=zb-h1"),
    "tensor-context-stock": nightly(f"{QWEN3} parallel.tensor=2 parallel.context=2 train.kernels=stock"),
    "pipeline-data": nightly(
        f"{QWEN2} {DEEP} parallel.schedule=zb-h1 launch.processes=4 train.recompute=full"
    ),
    "pipeline-context": nightly("parallel.pipeline=2 parallel.context=2"),
    "uneven-pipeline": nightly(
        f"{QWEN2} parallel.pipeline=3 parallelism.pipeline_parallel_last_stage_less_layers=1"
    ),
}


@pytest.mark.parametrize("layout", named(LAYOUTS))
def test_every_layout_follows_the_curve(train, layout):
    run = train(f"train.steps=5 {layout}")
    assert run.events("run_started")[0]["plan"]["layout"]["world_size"] > 1
    assert_follows(run, replay(run))


METHODS = {
    "recompute-full": slow("train.recompute=full launch.processes=2"),
    "recompute-selective": nightly("train.recompute=selective optimizer.implementation=foreach"),
    "recompute-joined": "train.recompute=full model.qkv_bias=false",
    "selective-joined": "train.recompute=selective model.qkv_bias=false",
    "one-micro-batch": nightly("train.micro_batch_size=8"),
    "compile": nightly(
        "compile.enable=true compile.backend=aot_eager train.recompute=selective launch.processes=2"
    ),
    "compile-stock": nightly("compile.enable=true compile.backend=aot_eager train.kernels=stock"),
}


@pytest.mark.parametrize("settings", named(METHODS))
def test_settings_that_change_only_the_method_keep_the_curve(train, settings):
    run = train(f"train.steps=5 {QWEN2} {settings}")
    assert_follows(run, replay(run))


@pytest.mark.parametrize(
    "layout", named({"one-rank": slow(""), "zb-h1": nightly("parallel.pipeline=2 parallel.schedule=zb-h1")})
)
def test_triton_kernels_follow_the_curve_under_the_interpreter(train, layout, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    small = "train.steps=4 train.global_batch_size=2 train.micro_batch_size=1 data.seq_length=4 eval.steps=1"
    run = train(f"{QWEN3} train.kernels=triton {small} {layout}")
    assert_follows(run, replay(run))
    ran = {event["op"] for event in run.events("kernel") if event["impl"] == "triton"}
    own = [] if layout else ["accumulate_embedding_grad"]  # only the last rank reports
    assert ran == {"rms_norm", "add_rms_norm", "swiglu", "split_qkv_rope", "linear_cross_entropy_into", *own}


@pytest.mark.parametrize(
    "layout",
    named(
        {
            "one-rank": "",
            "pipeline": slow("parallel.pipeline=2"),
            "tensor-stock": nightly("parallel.tensor=2 train.kernels=stock"),
            "fsdp": nightly("launch.processes=2"),
            "joined": nightly(
                "model.qkv_bias=false model.tie_embeddings=false parallel.shard=optimizer launch.processes=2"
            ),
        },
    ),
)
def test_bf16_is_used_and_stays_near_the_curve(train, layout):
    """Without FSDP, TorchTitan would run a pipeline or tensor parallelism in fp32."""
    run = train(f"train.steps=5 {QWEN2} train.precision=bf16 {layout}")
    expected = replay(run).loss
    assert run.column("loss") == pytest.approx(expected, abs=0.02)
    assert run.column("loss") != pytest.approx(expected, abs=1e-4)


def test_a_clipping_limit_of_zero_turns_clipping_off(train):
    off, high = (train(f"train.steps=4 optimizer.clip_grad={limit}") for limit in (0, 1000))
    assert off.column("loss") == high.column("loss")
    assert_follows(high, replay(high))
