"""The real MaxText against transformers in fp64, on one simulated device and on several."""

import pytest
import torch
from harness.oracle import assert_follows, cosine_rate, open_model, replay

pytestmark = pytest.mark.e2e

QWEN2 = "model.qkv_bias=true model.tie_embeddings=true"
QWEN3 = "model.qk_norm=true model.head_dim=16"
LLAMA3 = "model.rope_scaling.factor=32 model.rope_scaling.original_positions=16"

RUNS = {
    "llama3": LLAMA3,
    "qwen2-tensor": f"{QWEN2} parallel.tensor=2 train.micro_batch_size=1",
    "qwen3-fsdp-unscanned": f"{QWEN3} launch.processes=2 scan_layers=false train.recompute=full",
}
WIDER = {
    "optimizer-split": f"{QWEN2} launch.processes=2 parallel.shard=optimizer",
    "replicated-selective": "launch.processes=2 parallel.shard=none train.recompute=selective",
    "context": f"{QWEN3} parallel.context=2 train.micro_batch_size=8 train.kernels=stock",
    "hsdp-tiled-loss": f"{QWEN2} launch.processes=4 parallel.shard_ranks=2 num_vocab_tiling=2",
}


@pytest.mark.parametrize(
    "settings",
    [pytest.param(each, id=name) for name, each in RUNS.items()]
    + [pytest.param(each, id=name, marks=pytest.mark.slow) for name, each in WIDER.items()],
)
def test_curve_and_final_weights_equal_transformers(train, primus, settings):
    run = train(settings)
    curve = replay(run)
    assert_follows(run, curve)
    assert curve.loss[-1] < curve.loss[0] - 1
    assert max(curve.grad_norm) > 1, "clipping never triggered"
    assert "never_called" not in run.column("status", "patch")

    assert primus(f"export {run.folder} --to exported").code == 0
    exported = open_model("exported").state_dict()
    for name, expected in curve.model.state_dict().items():
        # A key's bias has no true gradient without rotation, so Adam amplifies rounding in its slow channels.
        if "k_proj.bias" not in name:
            torch.testing.assert_close(exported[name], expected, atol=1e-4, rtol=0, msg=name)

    if settings == LLAMA3:
        late = replay(run, rate=lambda step, *rest: cosine_rate(step - 1, *rest))
        for wrong in (late, replay(run, decays=lambda weight: True)):
            assert run.column("loss") != pytest.approx(wrong.loss, abs=1e-3)
