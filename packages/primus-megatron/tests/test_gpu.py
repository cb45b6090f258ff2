"""What only a GPU can show."""

import gzip
import json
import pickle

import pytest
import torch
from harness.chats import write_chats
from harness.families import FAMILIES, MAMBA2, plain
from harness.hybrid import ZEBRA
from harness.oracle import assert_follows, replay

from primus_core.checkpoint.store import complete_checkpoints

pytestmark = [
    pytest.mark.e2e,
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]

GPU = "launch.device=gpu launch.processes=1"
BF16 = f"{GPU} train.precision=bf16 checkpoint.enabled=false eval.steps=0"
FLASH = "train.precision=bf16 attention_backend=flash"
EXPERTS = {"moe_route", "moe_plan", "moe_permute", "moe_unpermute"}
ROUTED = {"moe_route", "moe_plan", "moe_mlp"}
SCAN = {"mamba2_mix", "gated_rms_norm"}
# Each family's shrunken form, and the kernels that it must run.
SHRUNKEN = {
    "qwen2.5": ("model.qkv_bias=true", {"split_qkv_rope", "swiglu"}),
    "mixtral": (FAMILIES["mixtral"], ROUTED),
    "grok": (f"{FAMILIES['mixtral']} model=grok2 model.moe.shared_ffn_hidden_size=32", ROUTED),
    "qwen3_moe": (FAMILIES["qwen3_moe"], ROUTED | {"split_qkv_rope"}),
    # Heads wide enough for cuDNN.
    "deepseek_v3": (f"{FAMILIES['deepseek_v3']} qk_pos_emb_head_dim=8 v_head_dim=16", ROUTED | {"rope"}),
    "gpt_oss": (FAMILIES["gpt_oss"], EXPERTS | {"attention"}),
    "llama4_scout": (f"{FAMILIES['llama4_scout']} model.window=1024", EXPERTS | {"moe_experts"}),
    "qwen3_5": (FAMILIES["qwen3_5"], ROUTED | {"pre_gated_delta_rule", "gated_delta_rule", "split_qkv_rope"}),
    "mamba2": (FAMILIES["mamba2"], SCAN),
    "zebra_llama": (f"{ZEBRA} qk_pos_emb_head_dim=8 v_head_dim=16", SCAN | {"rope"}),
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


@pytest.mark.parametrize(("model", "kernels"), SHRUNKEN.values(), ids=SHRUNKEN)
def test_each_family_learns_in_bf16_on_its_own_kernels_in_linear_memory(train, model, kernels):
    shape = f"{model} {BF16} train.global_batch_size=4 train.micro_batch_size=4"
    short, long = (train(f"{shape} data.seq_length={length}") for length in (4096, 8192))
    assert short.column("loss")[-1] < short.column("loss")[0] - 1
    assert {event["op"] for event in short.events("kernel") if event["impl"] == "triton"} >= kernels
    assert long.column("peak_memory")[-1] <= 2.02 * short.column("peak_memory")[-1]


# Heads of 64 are wide enough for Hopper's attention kernel.
REPEATABLE = {
    "dense": "model.tie_embeddings=true model.head_dim=64",
    "dense-eager": "model.head_dim=64 train.cuda_graphs=false",
    "narrow-heads": "",
    "moe": f"{FAMILIES['qwen3_moe']} model.head_dim=64",
    "hybrid": f"{FAMILIES['qwen3_5']} model.head_dim=64 model.rope_sections=[4,2,2]",
    "mamba2": FAMILIES["mamba2"],
    "moe-fp8": f"{FAMILIES['qwen3_moe']} model.head_dim=64 train.precision=fp8",
}


@pytest.mark.parametrize("model", REPEATABLE.values(), ids=REPEATABLE)
def test_deterministic_runs_give_the_same_bits_also_across_a_resume(train, model):
    settings = f"{GPU} train.precision=bf16 {model} train.deterministic=true data.seq_length=1024"
    whole = train(f"{settings} checkpoint.every=5", output="whole")
    resumed = train(f"{settings} checkpoint.from=whole checkpoint.step=5")
    assert resumed.column("grad_norm") == whole.column("grad_norm")[5:]
    assert resumed.column("loss") == whole.column("loss")[5:]


@pytest.mark.parametrize(
    ("settings", "kernel", "tolerance"),
    [
        (FLASH, "flash-varlen", 0.03),
        (f"{FLASH} lora.rank=4", "flash-varlen", 0.03),
        (f"{plain('qwen3_moe')} {FLASH} lora.rank=4", "flash-varlen", 0.05),
        ("train.precision=bf16 attention_backend=fused", "attention", 0.03),
        ("lora.rank=4", "attention", 1e-4),
        (plain("qwen3_5"), "gated_delta_rule", 1e-3),
        ("lora.rank=4 lora.tokens=[1,2]", "attention", 1e-4),
        (f"{FLASH} lora.rank=4 lora.tokens=[1,2] model.tie_embeddings=true", "flash-varlen", 0.03),
        (f"{MAMBA2} model.mamba.residual_in_fp32=true train.precision=bf16", "mamba2_mix", 0.05),
    ],
    ids=[
        "flash",
        "flash-lora",
        "experts-lora",
        "triton",
        "triton-lora",
        "delta-net",
        "token-rows",
        "tied-token-rows",
        "fp32-residual",
    ],
)
def test_packed_samples_stay_apart(train, settings, kernel, tolerance):
    run = train(f"{write_chats()} {GPU} {settings}")
    assert_follows(run, replay(run), tolerance)
    assert kernel in run.column("impl", "kernel") + run.column("op", "kernel")


@pytest.mark.parametrize(
    ("rank", "layout"),
    [
        (0, f"{FAMILIES['qwen3_moe']} model.moe.force_balance=true parallel.pipeline=2 parallel.expert=4"),
        (15, "parallel.tensor=2 parallel.pipeline=2 high_priority_stream_groups=[dp_cp,tp]"),
        (0, "parallel.shard=weights"),
    ],
    ids=["experts", "priority", "fsdp"],
)
def test_one_rank_of_a_large_layout_runs(train, rank, layout):
    cluster = f"launch.nodes=2 launch.processes=8 launch.only_rank={rank} train.global_batch_size=32"
    run = train(f"{BF16} {layout} {cluster} train.steps=3")
    assert run.column("step") == [1, 2, 3]
    assert all(0 < norm < float("inf") for norm in run.column("grad_norm"))


@pytest.mark.parametrize("graphs", ["false", "true"], ids=["eager", "cuda-graphs"])
def test_the_host_waits_for_nothing_in_a_layer_with_experts_or_between_two_steps(train, graphs):
    """Whole micro-batches and an update lie between the trace's first router or replay and its last."""
    traced = "train.steps=5 profile.start_step=4 profile.steps=2"
    run = train(f"{FAMILIES['qwen3_moe']} {BF16} train.cuda_graphs={graphs} {traced}")
    with gzip.open(run.folder / "profile/trace-rank-0.json.gz") as trace:
        events = json.load(trace)["traceEvents"]
    ops = [each["ts"] for each in events if each["name"] in ("_Logits", "_Replay")]
    waits = [each["ts"] for each in events if "Synchronize" in each["name"]]
    assert max(waits) > max(ops)  # for the reports
    assert [each for each in waits if min(ops) < each < max(ops)] == []


def test_late_reports_have_each_steps_own_figures(train):
    """Reporting the layers makes the host wait after every step."""
    settings = f"{FAMILIES['qwen3_moe']} {GPU} train.deterministic=true train.steps=12 eval.every=7"
    late, prompt = train(settings), train(f"{settings} log.layers_every=1")
    assert [each["status"] for each in late.events("patch") if each["id"] == "run_ahead"] == ["applied"]
    for name in ("step", "loss", "grad_norm", "lr", "total_tokens", "balance_loss"):
        assert late.column(name) == prompt.column(name)
    assert late.column("loss", "eval") == prompt.column("loss", "eval")
    seconds, times = late.column("seconds"), late.column("time")
    assert min(seconds) > 0
    assert sum(seconds[1:7]) == pytest.approx(times[6] - times[0], rel=0.05)


def test_a_diverged_step_is_not_saved_though_its_report_is_late(train):
    """The decay multiplies the weights by a thousand in each step."""
    rates = "optimizer.lr=1 optimizer.min_lr=1 optimizer.weight_decay=1001"
    run = train(f"{GPU} {rates} train.steps=30 checkpoint.every=1 checkpoint.keep=1", code=1)
    assert "diverged" in run.err
    assert run.column("step")[-1] > 2  # the first two are reported at once
    assert [each.step for each in complete_checkpoints(run.folder)] == [run.column("step")[-1] - 1]


def test_background_saves_recomputing_and_a_trace_leave_the_curve_alone(train):
    run = train(
        f"{GPU} train.precision=bf16 async_save=true checkpoint.every=5 "
        "train.recompute=selective profile.nvtx=true profile.start_step=3"
    )
    assert_follows(run, replay(run), 0.05)
    assert run.column("step", "checkpoint") == [5, 10]
    assert b'"cat": "kernel"' in gzip.decompress((run.folder / "profile/trace-rank-0.json.gz").read_bytes())
