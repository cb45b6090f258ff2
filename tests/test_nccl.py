"""Every layout of both PyTorch backends on real NCCL ranks, against the same run on one rank."""

import hashlib
import json
import os
import signal
import threading
from pathlib import Path

import pytest
from filelock import FileLock
from harness.chats import write_chats, write_records
from harness.commands import events, wait_for
from harness.families import FAMILIES

from primus_core import load_experiment
from primus_core.checkpoint.store import complete_checkpoints
from primus_core.model.huggingface import to_config
from primus_core.model.weights import portable_weights, write_weights

pytestmark = [pytest.mark.e2e, pytest.mark.gpu, pytest.mark.timeout(600)]

# Widths that FP8 takes on two tensor ranks, enough tokens for its rounding to average out, and a rate at which
# rounding does not grow from step to step.
BASE = (
    "model.num_layers=4 model.ffn_hidden_size=64 model.head_dim=16 train.steps=4 eval.steps=1 "
    "data.seq_length=64 optimizer.lr=3e-3 optimizer.warmup_steps=1 checkpoint.every=2"
)
DENSE = "model.qk_norm=true model.tie_embeddings=true"
MOE = f"{FAMILIES['qwen3_moe']} model.head_dim=16 model.moe.ffn_hidden_size=32"
MAMBA = f"{FAMILIES['mamba2']} model.mamba.groups=1"
EVERY_EXPERT = "model.moe.top_k=4"  # so that rounding routes no token elsewhere
# A weight's first gradient happens to be 2e-8, where Adam's usual epsilon turns rounding into 1e-4 of later norms.
DELTA_NET = f"{FAMILIES['qwen3_5']} {EVERY_EXPERT} optimizer.eps=1e-5"
THREE_HEADS = "model.num_heads=3 model.num_kv_heads=1"
PACKED = "train.task=sft"
DISTILL = "train.task=distill distill.teacher=teacher distill.label_weight=0.25"
PHASES = "phases='[{after_steps: 2, data.seq_length: 128, train.global_batch_size: 4}]'"
MTP = f"{DENSE} model.mtp_layers=1 train.mtp_loss=1"  # a weight at which its gradients show in the norm
BOTH = "megatron titan"
V = "parallel.pipeline=2 parallel.virtual_stages=2"
# The backends, the model, the ranks and the layout. A model with a `train.task` gets packed conversations.
LAYOUTS = {
    "data": (BOTH, DENSE, 2, ""),
    "replicas": (BOTH, DENSE, 2, "parallel.shard=none"),
    "hybrid-shards": (BOTH, DENSE, 4, "parallel.shard_ranks=2"),
    "fsdp": ("megatron", DENSE, 2, "parallel.shard=weights"),
    "own-fsdp": ("megatron", DENSE, 2, "parallel.shard=weights use_megatron_fsdp=true"),
    "copy-engine": (BOTH, DENSE, 2, "parallel.copy_engine_gather=true"),
    "copy-engine-fsdp": ("megatron", MOE, 2, "parallel.copy_engine_gather=true parallel.shard=weights"),
    "bf16-state": (BOTH, f"{DENSE} optimizer.moment_dtype=bf16", 2, "optimizer.gradient_dtype=bf16"),
    "split-optimizer": ("titan", DENSE, 2, "parallel.shard=optimizer"),
    "tensor": (BOTH, DENSE, 2, "parallel.tensor=2"),
    "context": (BOTH, DENSE, 2, "parallel.context=2"),
    "expert": (BOTH, MOE, 2, "parallel.expert=2"),
    "context-packed": (BOTH, f"{DENSE} {PACKED}", 2, "parallel.context=2"),
    "context-queries": (BOTH, f"{DENSE} {PACKED} {THREE_HEADS}", 2, "parallel.context=2"),
    # Heads that Hopper's own attention kernel takes.
    "context-wide-heads": (
        BOTH,
        f"{DENSE} {PACKED} {THREE_HEADS} model.head_dim=64",
        2,
        "parallel.context=2",
    ),
    "context-mamba": (BOTH, f"{MAMBA} {PACKED}", 2, "parallel.context=2"),
    "context-delta-net": (BOTH, f"{DELTA_NET} {PACKED}", 2, "parallel.context=2"),
    "tensor-mamba": (BOTH, f"{MAMBA} {PACKED}", 2, "parallel.tensor=2"),
    "tensor-delta-net": (BOTH, f"{DELTA_NET} {PACKED}", 2, "parallel.tensor=2"),
    "tensor-overlap": (BOTH, DENSE, 2, "parallel.tensor=2 parallel.overlap_tensor=true"),
    "expert-overlap": (BOTH, MOE, 2, "parallel.expert=2 parallel.overlap_expert=true"),
    "expert-tensor": (BOTH, MOE, 2, "parallel.tensor=2 parallel.expert_tensor=2"),
    "fsdp-expert": ("megatron", MOE, 4, "parallel.shard=weights parallel.expert=2"),
    "fsdp-lora": (
        "megatron",
        f"{MOE} {EVERY_EXPERT} lora.rank=4 lora.targets=[attention,experts]",
        2,
        "parallel.shard=weights",
    ),
    "pipeline": (BOTH, DENSE, 2, "parallel.pipeline=2"),
    "interleaved": (BOTH, DENSE, 2, V),
    "tensor-pipeline": (BOTH, DENSE, 4, "parallel.tensor=2 parallel.pipeline=2"),
    "uneven": (BOTH, DENSE, 3, "parallel.pipeline=3"),
    "zb-h1": (BOTH, DENSE, 2, "parallel.pipeline=2 parallel.schedule=zb-h1"),
    "zbv": (BOTH, DENSE, 2, f"{V} parallel.schedule=zbv"),
    "zbv-expert": (BOTH, MOE, 4, f"{V} parallel.schedule=zbv parallel.expert=2 train.micro_batch_size=1"),
    "zb-h1-tensor": (BOTH, DENSE, 4, "parallel.pipeline=2 parallel.schedule=zb-h1 parallel.tensor=2"),
    "dpo": (BOTH, f"{DENSE} train.task=dpo data.files=pairs.jsonl", 2, ""),
    "distill": (BOTH, f"{DENSE} {DISTILL}", 2, "parallel.tensor=2"),
    "phases": (BOTH, f"{DENSE} {PHASES}", 2, ""),
    "mtp-tensor": (BOTH, MTP, 2, "parallel.tensor=2"),
    "mtp-context": (BOTH, f"{MTP} {PACKED}", 2, "parallel.context=2"),
    "mtp-pipeline": (BOTH, MTP, 2, "parallel.pipeline=2"),
    "mtp-zbv": (BOTH, MTP, 2, f"{V} parallel.schedule=zbv"),
}
# Of the loss, and relative of the gradient norm. Under FP8, a tensor's scale depends on how it is split.
TOLERANCES = {"fp32": (1e-4, 1e-4), "bf16": (0.01, 0.02), "fp8": (0.03, 0.06)}
CASES = [
    pytest.param(backend, *rest, precision, id=f"{backend}-{name}-{precision}")
    for precision in TOLERANCES
    for name, (backends, *rest) in LAYOUTS.items()
    for backend in backends.split()
    if not (precision == "fp8" and "overlap_tensor" in rest[-1])  # as both do
]


def column(run, field, kind="step"):
    """Through all phases."""
    return [event[field] for event in events(kind, run.folder)]


def curve(run):
    return {name: column(run, name) for name in ("loss", "grad_norm")} | {"eval": column(run, "loss", "eval")}


def write_inputs():
    """Conversations, preference pairs and a teacher."""
    pairs = (
        {"prompt": "sum of " + "one " * (at % 5), "chosen": "two " * (at % 3) + "end", "rejected": "is the"}
        for at in range(400)
    )
    write_records("pairs.jsonl", pairs)
    teacher = load_experiment("small.yaml", f"{BASE} {DENSE}".split()).model
    Path("teacher").mkdir()
    Path("teacher/config.json").write_text(json.dumps(to_config(teacher)))
    write_weights(Path("teacher"), teacher, portable_weights(teacher, seed=7))
    return f"{write_chats(400)} train.global_batch_size=32 train.micro_batch_size=16"


def assert_same_curve(run, expected, precision="fp32", after=0):
    found, (loss, norm) = curve(run), TOLERANCES[precision]
    assert found["loss"] == pytest.approx(expected["loss"][after:], abs=loss)
    assert found["grad_norm"] == pytest.approx(expected["grad_norm"][after:], rel=norm)
    assert found["eval"][-1] == pytest.approx(expected["eval"][-1], abs=loss)  # a branch also evaluates first


@pytest.fixture
def one_rank(nccl, shared_folder):
    """The curve on one rank, which pytest's workers share."""

    def trained(settings):
        file = shared_folder / f"{hashlib.sha256(settings.encode()).hexdigest()}.json"
        with FileLock(f"{file}.lock"):
            if not file.exists():
                run = nccl(
                    f"{settings} launch.processes=1 checkpoint.enabled={json.dumps(PHASES in settings)}"
                )
                file.write_text(json.dumps(curve(run)))
        return json.loads(file.read_text())

    return trained


@pytest.mark.parametrize(("backend", "model", "ranks", "layout", "precision"), CASES)
def test_a_layout_follows_one_rank(nccl, one_rank, backend, model, ranks, layout, precision):
    data = write_inputs() if "train.task" in model else ""
    settings = f"{data} backend={backend} {BASE} {model} train.precision={precision}".strip()
    run = nccl(f"{settings} launch.processes={ranks} {layout}")
    assert_same_curve(run, one_rank(settings), precision)
    assert column(run, "step", "checkpoint") == [2, 4]
    assert "never_called" not in column(run, "status", "patch")


@pytest.mark.parametrize("backend", BOTH.split())
@pytest.mark.parametrize(
    ("model", "before", "after", "precision"),
    [
        (DENSE, "parallel.tensor=2", "parallel.pipeline=2", "fp32"),
        (DENSE, V, "", "bf16"),
        (DENSE, "", "parallel.context=2", "fp8"),
        (MOE, "parallel.expert=2", "parallel.pipeline=2", "fp32"),
    ],
    ids=["tensor-to-pipeline", "interleaved-to-data", "data-to-context", "expert-to-pipeline"],
)
def test_a_run_resumes_on_another_layout(nccl, one_rank, backend, model, before, after, precision):
    settings = f"backend={backend} {BASE} {model} train.precision={precision}"
    nccl(f"{settings} launch.processes=2 {before}", output="first")
    resumed = nccl(f"{settings} launch.processes=2 {after} checkpoint.from=first checkpoint.step=2")
    assert_same_curve(resumed, one_rank(settings), precision, after=2)


@pytest.mark.parametrize("backend", BOTH.split())
def test_a_killed_rank_ends_the_run_and_loses_no_checkpoint(nccl, one_rank, workdir, backend):
    settings = f"backend={backend} {BASE} {DENSE} train.precision=fp32"
    # The same rates as the short run has, and far from its end when the kill comes.
    longer = f"{settings} optimizer.decay_steps=4 train.steps=1000 checkpoint.keep=0 launch.processes=2"

    def kill():
        wait_for(lambda: events("checkpoint", workdir / "killed"))
        pids = {event["rank"]: event["pid"] for event in events("rank_started", workdir / "killed")}
        os.kill(pids[1], signal.SIGKILL)

    threading.Thread(target=kill, daemon=True).start()
    assert "rank 1" in nccl(longer, output="killed", code=1).err
    assert complete_checkpoints(workdir / "killed")[0].step == 2
    resumed = nccl(f"{settings} launch.processes=2 checkpoint.from=killed checkpoint.step=2")
    assert_same_curve(resumed, one_rank(settings), after=2)


def test_a_titan_stage_that_holds_no_adapter(nccl, one_rank):
    """The first layer is dense, so the first stage has no experts to adapt."""
    model = f"{FAMILIES['deepseek_v3']} lora.rank=4 lora.targets=[experts]"
    settings = f"backend=titan {BASE} {model} model.num_layers=2 model.moe.bias_update_rate=0"
    assert_same_curve(nccl(f"{settings} launch.processes=2 parallel.pipeline=2"), one_rank(settings))
