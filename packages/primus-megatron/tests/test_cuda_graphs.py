"""Small layers are replayed from CUDA graphs, and train as they do without."""

import gzip
import json

import pytest
import torch
from harness.chats import write_chats
from harness.families import FAMILIES, plain
from harness.oracle import assert_follows, replay

from primus_kernels import has_fp8_experts

pytestmark = [
    pytest.mark.e2e,
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]
GRAPHS = "launch.device=gpu launch.processes=1 train.cuda_graphs=true"


def layers(run):
    return [(each["impl"], each["reason"]) for each in run.events("kernel") if each["op"] == "layers"]


@pytest.mark.parametrize(
    ("packed", "settings", "tolerance"),
    [
        (False, "model.tie_embeddings=true model.qkv_bias=true", 1e-4),
        (False, "lora.rank=4 lora.tokens=[1,2] model.init=portable", 1e-4),
        (True, "lora.rank=4 lora.tokens=[1,2]", 1e-4),
        (True, f"{plain('mamba2')} model.mamba.groups=1", 1e-3),
        (True, "train.precision=bf16 model.head_dim=64", 0.03),
    ],
    ids=["pretrain", "token-rows", "lora", "mamba2", "bf16"],
)
def test_replayed_layers_follow_transformers(train, packed, settings, tolerance):
    run = train(f"{write_chats() if packed else ''} {GRAPHS} {settings}")
    assert [impl for impl, _ in layers(run)] == ["cuda-graphs"]
    assert_follows(run, replay(run), tolerance)


def test_a_replayed_z_loss_follows_the_reference_kernels(train):
    graphed, on_cpu = train(f"{GRAPHS} train.z_loss=0.1"), train("train.z_loss=0.1")
    for name in ("loss", "z_loss", "grad_norm"):
        assert graphed.column(name) == pytest.approx(on_cpu.column(name), rel=1e-4)


def test_a_row_of_many_samples_gets_another_graph(train, workdir):
    """A row holds one long sample, or over a hundred short ones."""
    lengths = [509] * 4 + [1] * 250
    records = [{"input_ids": [5 + n % 90] * 3 + [7 + n % 50] * length} for n, length in enumerate(lengths)]
    records = [each | {"labels": each["input_ids"]} for each in records]
    (workdir / "rows.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    data = "train.task=sft data.files=[rows.jsonl] data.held_out=0 data.seq_length=512 eval.steps=0"
    run = train(f"{GRAPHS} {data} train.micro_batch_size=1 train.global_batch_size=4 train.steps=4")
    assert_follows(run, replay(run))


def test_fp8_sees_each_update_of_the_weights(train):
    settings = (
        f"{GRAPHS} train.precision=fp8 model.ffn_hidden_size=64 model.head_dim=16 train.micro_batch_size=1"
    )
    graphed, eager = train(settings), train(f"{settings} train.cuda_graphs=false", output="eager")
    assert (len(layers(graphed)), layers(eager)) == (1, [])
    assert graphed.column("loss") == pytest.approx(eager.column("loss"), abs=0.01)


@pytest.mark.parametrize("length", [2048, 4096], ids=["graphed-loss", "eager-loss"])
def test_the_peak_memory_counts_the_replayed_activations(train, length):
    settings = (
        f"{GRAPHS} model.vocab_size=16384 data.seq_length={length} train.micro_batch_size=4 train.steps=3"
    )
    graphed, eager = train(settings), train(f"{settings} train.cuda_graphs=false", output="eager")
    # An eager backward pass can use the loss's workspace again, where a graph has a pool of its own.
    assert 0.98 <= graphed.column("peak_memory")[-1] / eager.column("peak_memory")[-1] <= 1.25


def test_replaying_changes_no_bit(train):
    shape = "model.num_layers=8 model.hidden_size=512 model.ffn_hidden_size=2048 model.head_dim=64"
    settings = f"{GRAPHS} {shape} data.seq_length=1024 train.precision=bf16 train.deterministic=true"
    graphed, eager = train(settings), train(f"{settings} train.cuda_graphs=false", output="eager")
    assert graphed.column("grad_norm") == eager.column("grad_norm")


def test_a_micro_batch_is_three_replays(train):
    """The layers' two passes, and the loss."""
    run = train(f"{GRAPHS} train.precision=bf16 train.steps=3 profile.start_step=2 profile.steps=1")
    with gzip.open(run.folder / "profile/trace-rank-0.json.gz") as trace:
        names = [each["name"] for each in json.load(trace)["traceEvents"]]
    assert sum(name.endswith("GraphLaunch") for name in names) == 3 * 4


def test_replicas_overlap_their_collectives_with_replays(nccl):
    run = nccl("launch.processes=2 train.cuda_graphs=true train.micro_batch_size=1")
    assert {impl for impl, _ in layers(run)} == {"cuda-graphs"}
    assert_follows(run, replay(run))


# Sizes that Hopper's kernels take, and so few tokens that the experts' gradients are batched.
EXPERTS = (
    "model.hidden_size=64 model.moe.ffn_hidden_size=64 model.moe.experts=8 train.micro_batch_size=1 "
    "train.global_batch_size=5 train.steps=4 data.seq_length=16"
)
on_hopper = pytest.mark.skipif(
    not (torch.cuda.is_available() and has_fp8_experts(torch.device("cuda"), torch.bfloat16, 64, 64)),
    reason="needs the kernels for Hopper",
)


@on_hopper
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", "train.precision=fp8 model.head_dim=64 model.moe.z_loss=0.01 eval.every=2"),
        ("deepseek_v3", "train.precision=bf16"),
        ("qwen3_5", "train.precision=bf16"),
    ],
    ids=["fp8", "expert-bias", "delta-net"],
)
def test_replaying_experts_changes_no_bit(train, family, settings):
    settings = f"{GRAPHS} {FAMILIES[family]} {EXPERTS} train.deterministic=true {settings}"
    graphed, eager = train(settings), train(f"{settings} train.cuda_graphs=false", output="eager")
    assert [impl for impl, _ in layers(graphed)] == ["cuda-graphs"]
    for name in ("loss", "balance_loss", "grad_norm"):
        assert graphed.column(name) == eager.column(name)


def test_what_cannot_be_captured_is_named(train):
    run = train(f"{GRAPHS} {FAMILIES['qwen3_moe']} train.steps=2")
    assert layers(run) == [("eager", "CUDA graphs do not capture experts without Hopper's kernels")]
