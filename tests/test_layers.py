"""TorchTitan against Megatron, with what transformers lacks switched on: the balance loss and a moving bias."""

import pytest
from harness.chats import write_chats
from harness.families import FAMILIES, LLAMA3, QWEN2, QWEN3, smooth
from harness.hybrid import ZEBRA
from harness.tiers import nightly, slow

pytestmark = pytest.mark.e2e

BALANCED = "model.moe.balance_loss=0.1 model.moe.bias_update_rate=0.02"
ADJACENT = f"{QWEN3} model.rope_adjacent=true model.rope_fraction=0.5 model.attention_gate=true"
MODELS = {"llama3": LLAMA3, "qwen2": QWEN2, "qwen3": QWEN3, "zebra": ZEBRA, "adjacent": ADJACENT} | {
    name: f"{smooth(name)} {BALANCED * ('model.moe' in shape)}" for name, shape in FAMILIES.items()
}
FSDP = "launch.processes=2 parallel.shard=weights"
COMPILED = "compile.enable=true compile.backend=aot_eager"
ZERO_BUBBLE = "parallel.pipeline=2 parallel.schedule=zb-h1"


def assert_same_curve(train, settings, layout):
    megatron, titan = train(settings), train(f"{settings} {layout}", backend="titan")
    for field in ("loss", "grad_norm", *["balance_loss"] * ("model.moe" in settings)):
        assert titan.column(field) == pytest.approx(megatron.column(field), rel=1e-4), field
    assert titan.column("loss") == pytest.approx(megatron.column("loss"), abs=1e-4)
    assert titan.column("loss", "eval") == pytest.approx(megatron.column("loss", "eval"), abs=1e-4)
    assert "never_called" not in titan.column("status", "patch")
    assert "recompile_limit" not in (titan.folder / "logs/rank-0.log").read_text()


@pytest.mark.parametrize("name", [name if name == "qwen3_5" else slow(name) for name in MODELS])
def test_every_family_pretrains_under_fsdp(train, name):
    assert_same_curve(train, f"{MODELS[name]} train.steps=5 data.mask_eos=true", FSDP)


@pytest.mark.parametrize("name", [name if name == "deepseek_v3" else nightly(name) for name in MODELS])
def test_every_family_trains_lora_on_packed_rows_under_fsdp(train, name):
    assert_same_curve(train, f"{MODELS[name]} {write_chats()} lora.rank=4", FSDP)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        slow("qwen3_5", ""),
        slow("deepseek_v3", "parallel.tensor=2"),
        nightly("qwen3_5", "parallel.expert=2 train.recompute=selective"),
        nightly("mamba2", "parallel.pipeline=2 train.recompute=full"),
        nightly("gpt_oss", "parallel.tensor=2 parallel.expert=2"),
        nightly("gpt_oss", "parallel.context=2 data.packing=false"),
        nightly("qwen3", f"{COMPILED} parallel.tensor=2"),
        nightly("qwen2", f"{COMPILED} parallel.context=2 data.packing=false"),
        nightly("zebra", f"{COMPILED} train.micro_batch_size=1"),
        nightly("llama4_scout", ZERO_BUBBLE),
        nightly("deepseek_v3", "train.kernels=stock parallel.context=2 data.packing=false"),
    ],
)
def test_full_fine_tuning_on_other_layouts(train, name, layout):
    packing = "data.packing=false" * ("packing" in layout)
    assert_same_curve(train, f"{MODELS[name]} {write_chats()} {packing}", layout)
