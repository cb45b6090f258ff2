"""Transformer Engine's layers on a GPU, against transformers in fp64."""

from importlib.util import find_spec
from itertools import combinations

import pytest
import torch
from harness.families import LLAMA3, QWEN2, QWEN3
from harness.oracle import assert_follows, open_model, replay

pytestmark = [
    pytest.mark.e2e,
    pytest.mark.gpu,
    pytest.mark.skipif(
        not (torch.cuda.is_available() and find_spec("transformer_engine")),
        reason="needs a GPU and Transformer Engine",
    ),
]

# Blockwise scaling takes blocks of 128 by 128.
ENGINE = (
    "launch.device=gpu launch.processes=1 train.kernels=stock transformer_impl=transformer_engine "
    "model.hidden_size=128 model.ffn_hidden_size=256 model.head_dim=32 model.init_std=0.05 data.seq_length=64 "
    "optimizer.lr=2e-3 optimizer.min_lr=0 train.steps=6 checkpoint.every=3"
)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        (f"{QWEN3} model.head_dim=32 train.precision=bf16", 0.02),
        (f"{QWEN2} train.precision=bf16", 0.02),
        (f"{LLAMA3} train.precision=fp8", 0.1),
        ("train.precision=fp8 fp8_recipe=blockwise", 0.1),
    ],
    ids=["qwen3-bf16", "qwen2-bf16", "current-scaling", "blockwise"],
)
def test_it_follows_the_curve_resumes_and_exports(train, primus, settings, tolerance):
    whole = train(f"{ENGINE} {settings}", output="whole")
    curve = replay(whole)
    assert_follows(whole, curve, tolerance)

    resumed = train(f"{ENGINE} {settings} checkpoint.from=whole checkpoint.step=3")
    assert resumed.column("loss") == pytest.approx(whole.column("loss")[3:], abs=1e-3)

    assert primus(f"export {whole.folder} --to exported").code == 0
    exported = open_model("exported").state_dict()
    for name, expected in curve.model.state_dict().items():
        # Six steps move a weight by 0.007 at most, and a misplaced one would be 0.05 away.
        assert (exported[name] - expected).abs().mean() < 0.004, name


def test_each_fp8_recipe_rounds_in_its_own_way(train):
    step = f"{ENGINE} train.steps=1 eval.steps=0 checkpoint.enabled=false train.precision="
    norms = [
        train(step + each).column("grad_norm")[0] for each in ("bf16", "fp8", "fp8 fp8_recipe=blockwise")
    ]
    assert min(abs(one / other - 1) for one, other in combinations(norms, 2)) > 1e-5
