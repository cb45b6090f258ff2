"""What only a GPU can show."""

import pickle

import pytest
import torch
from harness.chats import write_chats
from harness.families import FAMILIES, plain
from harness.oracle import assert_follows, replay

pytestmark = [
    pytest.mark.e2e,
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]

GPU = "launch.device=gpu launch.processes=1"
BF16 = f"{GPU} train.precision=bf16 checkpoint.enabled=false eval.steps=0"
EXPERTS = {"moe_route", "moe_plan", "moe_permute", "moe_unpermute"}
KERNELS = {
    "qwen3_moe": EXPERTS | {"moe_experts", "split_qkv_rope"},
    "deepseek_v3": EXPERTS | {"moe_experts", "rope"},
    "gpt_oss": EXPERTS | {"attention"},
    "llama4_scout": EXPERTS | {"moe_experts"},
    "qwen3_5": EXPERTS | {"pre_gated_delta_rule", "gated_delta_rule", "split_qkv_rope"},
    "mamba2": {"causal_conv1d", "mamba2_scan"},
}


def test_fp32_follows_transformers_also_from_cpu_initialisation(train):
    run = train(
        f"{GPU} model.qk_norm=true model.tie_embeddings=true use_cpu_initialization=true profile.memory=true"
    )
    assert_follows(run, replay(run))
    snapshot = pickle.loads((run.folder / "profile/memory-rank-0.pickle").read_bytes())
    assert "build_stage" in {
        frame["name"] for event in snapshot["device_traces"][0] for frame in event["frames"]
    }


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [("model.tie_embeddings=true", 1e-4), (f"{plain('deepseek_v3')} train.precision=bf16", 0.05)],
    ids=["dense", "moe"],
)
def test_fsdp_follows_transformers(train, settings, tolerance):
    run = train(f"{GPU} parallel.shard=weights {settings}")
    assert_follows(run, replay(run), tolerance)


@pytest.mark.parametrize("family", KERNELS)
def test_each_family_learns_in_bf16_on_its_own_kernels_in_linear_memory(train, family):
    # Heads wide enough for cuDNN, and the same rows at once.
    wide = "qk_pos_emb_head_dim=8 v_head_dim=16" if family == "deepseek_v3" else ""
    shape = f"{FAMILIES[family]} {wide} {BF16} train.global_batch_size=4 train.micro_batch_size=4"
    window = "model.window=1024" if family == "llama4_scout" else ""
    short, long = (train(f"{shape} {window} data.seq_length={length}") for length in (4096, 8192))
    assert short.column("loss")[-1] < short.column("loss")[0] - 1
    assert {event["op"] for event in short.events("kernel") if event["impl"] == "triton"} >= KERNELS[family]
    assert long.column("peak_memory")[-1] <= 2.02 * short.column("peak_memory")[-1]


@pytest.mark.parametrize("model", ["model.tie_embeddings=true", FAMILIES["qwen3_moe"]], ids=["dense", "moe"])
def test_deterministic_runs_give_the_same_bits_also_across_a_resume(train, model):
    settings = (
        f"{model} {GPU} train.precision=bf16 train.deterministic=true data.seq_length=1024 checkpoint.every=5"
    )
    whole = train(settings, output="whole")
    resumed = train(f"{settings} checkpoint.from=whole checkpoint.step=5")
    assert resumed.column("grad_norm") == whole.column("grad_norm")[5:]
    assert resumed.column("loss") == whole.column("loss")[5:]


@pytest.mark.parametrize(
    ("settings", "kernel", "tolerance"),
    [
        ("train.precision=bf16", "flash-varlen", 0.03),
        ("train.precision=bf16 lora.rank=4", "flash-varlen", 0.03),
        (f"{plain('qwen3_moe')} train.precision=bf16 lora.rank=4", "flash-varlen", 0.05),
        ("lora.rank=4", "attention", 1e-4),
        (plain("qwen3_5"), "gated_delta_rule", 1e-3),
    ],
    ids=["flash", "flash-lora", "experts-lora", "triton-lora", "delta-net"],
)
def test_packed_samples_stay_apart(train, settings, kernel, tolerance):
    run = train(f"{write_chats()} {GPU} {settings}")
    assert_follows(run, replay(run), tolerance)
    assert kernel in run.column("impl", "kernel") + run.column("op", "kernel")
