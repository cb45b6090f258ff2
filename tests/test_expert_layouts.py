"""Experts split by tensor, overlapped collectives, and FSDP with experts and LoRA, against one rank."""

import pytest
import torch
from harness.chats import write_chats
from harness.families import QWEN2, smooth
from harness.tiers import named, nightly, slow
from safetensors.torch import load_file

pytestmark = pytest.mark.e2e

TITAN = "backend=titan"
SPLIT = "parallel.tensor=2 parallel.expert_tensor=2"
HALVES = "parallel.expert=2 parallel.overlap_expert=true"
OVERLAP = "parallel.tensor=2 parallel.overlap_tensor=true"
FSDP = "parallel.shard=weights"
PIPELINE = "parallel.pipeline=2 parallel.schedule=zb-h1"
MODELS = {
    name: f"{smooth(name)} model.moe.balance_loss=0.1"
    for name in ("qwen3_moe", "deepseek_v3", "gpt_oss", "llama4_scout", "qwen3_5")
}
MODELS |= {
    "dense": QWEN2,
    "four-heads": "model.num_kv_heads=4",
    "two-experts": f"{MODELS['qwen3_moe']} model.moe.experts=2",
    "quantized": f"{MODELS['qwen3_5']} lora.quantize=nf4",
    "six-experts": f"{MODELS['qwen3_moe']} model.moe.experts=6",
}
LAYOUTS = {
    "halves": pytest.param("deepseek_v3", HALVES),
    "halves-of-tokens": nightly("two-experts", f"{HALVES} {TITAN}"),
    "uneven-halves": slow("six-experts", f"{HALVES} {TITAN} train.recompute=selective"),
    "halves-with-biases": nightly("gpt_oss", f"{HALVES} train.recompute=full"),
    "halves-zero-bubble": nightly("qwen3_moe", f"{HALVES} {PIPELINE}"),
    "halves-zero-bubble-titan": nightly("qwen3_moe", f"{HALVES} {PIPELINE} {TITAN}"),
    "split": slow("gpt_oss", SPLIT),
    "split-titan": slow("deepseek_v3", f"{SPLIT} parallel.overlap_tensor=true {TITAN}"),
    "split-halves": nightly("qwen3_5", f"{SPLIT} {HALVES} parallel.overlap_tensor=true"),
    "split-halves-titan": nightly("gpt_oss", f"{SPLIT} {HALVES} {TITAN}"),
    "split-fsdp-titan": nightly("two-experts", f"{SPLIT} launch.processes=8 {TITAN}"),
    "split-weighed-inputs": nightly("llama4_scout", f"{SPLIT} parallel.context=2"),
    "fsdp": slow("deepseek_v3", f"{FSDP} {HALVES} launch.processes=4"),
    "fsdp-tensor": nightly("two-experts", f"{FSDP} parallel.expert=2 parallel.tensor=2 train.recompute=full"),
    "fsdp-split": nightly("gpt_oss", f"{FSDP} {SPLIT} launch.processes=4"),
    "overlap": slow("dense", OVERLAP),
    "overlap-4": nightly("four-heads", f"{OVERLAP} parallel.tensor=4 train.recompute=selective"),
    "overlap-zero-bubble": nightly("dense", f"{OVERLAP} {PIPELINE}"),
    "overlap-titan": slow("dense", f"{OVERLAP} {TITAN} train.recompute=selective"),
}
ADAPTED = {
    "fsdp": slow("qwen3_moe", f"{FSDP} parallel.expert=2"),
    "fsdp-tensor": nightly(
        "deepseek_v3", f"{FSDP} parallel.tensor=2 launch.processes=4 train.recompute=full"
    ),
    "fsdp-titan": slow("qwen3_moe", f"{FSDP} parallel.expert=2 launch.processes=4 {TITAN}"),
    "split": nightly("gpt_oss", f"{SPLIT} {HALVES}"),
    "split-titan": nightly("qwen3_moe", f"{SPLIT} {HALVES} {TITAN}"),
    "split-quantized": nightly("quantized", SPLIT),
}


def assert_same_curve(run, one, after=0):
    for field in ("loss", "grad_norm"):
        assert run.column(field) == pytest.approx(one.column(field)[after:], rel=2e-5), field
    assert run.column("loss", "eval")[-1] == pytest.approx(one.column("loss", "eval")[-1], abs=1e-4)


@pytest.mark.parametrize(("name", "layout"), named(LAYOUTS))
def test_a_layout_follows_one_rank(train, baseline, name, layout):
    model = f"{MODELS[name]} train.steps=4"
    assert_same_curve(train(f"{model} {layout}"), baseline(model))


@pytest.mark.parametrize(("name", "layout"), named(ADAPTED))
def test_lora_follows_one_rank(train, name, layout):
    model = f"{MODELS[name]} {write_chats()} train.micro_batch_size=1 lora.rank=4 lora.targets=[attention,experts]"
    assert_same_curve(train(f"{model} {layout}"), train(model))


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (SPLIT, "parallel.expert=2"),
        ("", SPLIT),
        (f"{SPLIT} {TITAN}", f"parallel.expert=2 {TITAN}"),
        (f"{FSDP} {SPLIT} launch.processes=6 train.micro_batch_size=1", f"{FSDP} parallel.expert=2"),
    ],
)
def test_split_experts_resume_on_another_layout(train, baseline, before, after):
    model = f"{MODELS['gpt_oss']} train.steps=4 train.global_batch_size=12"
    train(f"{model} {before} optimizer.decay_steps=4 train.steps=2", output="halves")
    assert_same_curve(train(f"{model} {after}", output="halves"), baseline(model), after=2)


@pytest.mark.nightly
@pytest.mark.parametrize("more", ["lora.tokens=[5,9]", "lora.train=[norms,embeddings]"])
def test_lora_under_fsdp_resumes_on_one_rank_and_exports(train, primus, more):
    model = f"{QWEN2} {write_chats()} lora.rank=4 {more} optimizer.decay_steps=4"
    whole = train(model)
    train(f"{model} {FSDP} launch.processes=2 train.steps=2", output="halves")
    assert_same_curve(train(f"{model} {FSDP}", output="halves"), whole, after=2)
    merged = []
    for run in (whole.folder, "halves"):
        assert primus(f"export {run} --merge --to {run}-out").code == 0
        merged.append(load_file(f"{run}-out/model.safetensors"))
    torch.testing.assert_close(*merged, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "cause", "cure"),
    [
        ("parallel.expert_tensor=2", "Set parallel.tensor to 2", "parallel.tensor=2"),
        (f"{SPLIT} model.moe.ffn_hidden_size=24", "each rank's width is 12", "parallel.expert_tensor=null"),
        ("parallel.overlap_expert=true", "parallel.expert above 1", "parallel.expert=2"),
        (f"{OVERLAP} lora.rank=4", "LoRA multiplies", "parallel.overlap_tensor=false"),
        (f"{OVERLAP} train.precision=fp8", "FP8 multiplies", "parallel.overlap_tensor=false"),
    ],
)
def test_what_cannot_run_is_refused_with_a_way_out(primus, settings, cause, cure):
    check = f"config check backend=megatron {MODELS['qwen3_moe']} data.mock=true launch.device=cpu {settings}"
    result = primus(check)
    assert (result.code, cause in result.err) == (2, True), result.err
    assert primus(f"{check} {cure}").code == 0
