"""The recurrent mixers with their Triton kernels, on the real Megatron, against transformers."""

import pytest
from harness.families import plain
from harness.oracle import assert_follows, replay

pytestmark = [pytest.mark.e2e, pytest.mark.nightly]

SHORT = (
    "train.kernels=triton train.steps=3 train.global_batch_size=2 train.micro_batch_size=2 data.seq_length=8"
)


@pytest.mark.parametrize("recompute", ["none", "selective"])
@pytest.mark.parametrize(("name", "op"), [("mamba2", "mamba2_mix"), ("qwen3_5", "pre_gated_delta_rule")])
def test_the_kernels_follow_the_curve_under_the_interpreter(train, name, op, recompute):
    run = train(f"{plain(name)} {SHORT} train.recompute={recompute} eval.steps=1")
    assert_follows(run, replay(run))
    assert {event["op"] for event in run.events("kernel") if event["impl"] == "triton"} >= {
        op,
        "gated_rms_norm",
    }
