"""`use_megatron_fsdp` against transformers, and against torch's FSDP2."""

import pytest
from harness.families import QWEN2, QWEN3, plain
from harness.oracle import assert_follows, replay
from harness.tiers import named, nightly, slow

pytestmark = pytest.mark.e2e

FSDP = "parallel.shard=weights launch.processes=2"
OWN = f"{FSDP} use_megatron_fsdp=true"
CASES = {
    "untied": slow(f"{QWEN3} eval.every=2"),
    "tied-three-ranks": nightly(f"{QWEN2} launch.processes=3 train.global_batch_size=12"),
    "one-rank": nightly("launch.processes=1"),
    "tensor": nightly(f"{QWEN3} parallel.tensor=2 launch.processes=4"),
    "context-recompute": nightly("parallel.context=2 train.recompute=full"),
    "selective": nightly("train.recompute=selective"),
    "experts": nightly(plain("deepseek_v3")),
    "delta-net": nightly(plain("qwen3_5")),
}


@pytest.mark.parametrize("settings", named(CASES))
def test_it_follows_the_curve(train, settings):
    run = train(f"{OWN} train.steps=4 {settings}")
    assert_follows(run, replay(run))
    assert "megatron_fsdp" in {each["id"] for each in run.events("patch") if each["status"] == "applied"}


@pytest.mark.nightly
def test_bf16_stays_near_the_curve(train):
    run = train(f"{OWN} train.precision=bf16 optimizer.moment_dtype=bf16 optimizer.gradient_dtype=bf16")
    curve = replay(run)
    assert run.column("loss") == pytest.approx(curve.loss, abs=0.02)
    assert run.column("grad_norm")[0] == pytest.approx(curve.grad_norm[0], rel=2e-3)


@pytest.mark.nightly
def test_it_shares_checkpoints_with_torchs_fsdp(train):
    whole = train(f"{QWEN2} train.steps=6")
    for steps, layout in ((2, OWN), (4, f"{FSDP} launch.processes=1"), (6, OWN)):
        run = train(f"{QWEN2} optimizer.decay_steps=6 train.steps={steps} {layout}", output="parts")
        assert run.column("loss") == pytest.approx(whole.column("loss")[steps - 2 : steps], abs=1e-4)


@pytest.mark.nightly
@pytest.mark.parametrize("sharded", [FSDP, OWN], ids=["torch", "megatron"])
def test_each_layers_norms_are_those_of_one_rank(train, sharded):
    run, one = (train(f"{layout} train.steps=2 log.layers_every=2") for layout in (sharded, ""))
    for name in ("weight_norm", "grad_norm"):
        assert run.column(name, "layers")[-1] == pytest.approx(one.column(name, "layers")[-1], rel=1e-4)
