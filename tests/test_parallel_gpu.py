"""What the layouts are for, on a GPU: memory that follows a rank's tokens, and collectives beside computation.

Run with `-s` to see the figures.
"""

import gzip
import json

import pytest

pytestmark = [pytest.mark.e2e, pytest.mark.gpu, pytest.mark.timeout(600)]

TRIAL = (
    "model.init=native data.mock=true train.precision=bf16 optimizer.lr=1e-4 optimizer.min_lr=0 eval.steps=0 "
    "checkpoint.enabled=false train.micro_batch_size=1 model.init_std=0.02"
)
# The real widths, with few layers and a small vocabulary, so that activations are most of the memory.
LAYERS = {
    "llama3.2_1B": "model.num_layers=4 model.hidden_size=2048 model.ffn_hidden_size=8192",
    "qwen2.5_0.5B": "model.num_layers=5 model.hidden_size=896 model.ffn_hidden_size=4864",
    "mamba2_370M": "model.num_layers=6 model.hidden_size=1024 model.ffn_hidden_size=0",
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_context_ranks_memory_follows_its_own_tokens(nccl, name):
    # With whole replicas, or the sharded optimizer would make room for what context parallelism adds.
    model = f"model={name} {LAYERS[name]} {TRIAL} train.steps=2 train.global_batch_size=1 parallel.shard=none"
    short = nccl(f"{model} data.seq_length=16384 launch.processes=1")
    long = nccl(f"{model} data.seq_length=131072 parallel.context=8 launch.processes=8 launch.only_rank=3")
    one, eight = (run.column("peak_memory")[-1] / 2**30 for run in (short, long))
    print(f"\n{name}: {one:.2f} GiB at 16k on one rank, {eight:.2f} GiB at 128k on one of eight")
    assert eight < 1.15 * one


def matmuls_beside_collectives(run):
    """The share of rank 0's matmuls that ran, at least in part, while one of its NCCL kernels did."""
    events = json.loads(gzip.decompress((run.folder / "profile/trace-rank-0.json.gz").read_bytes()))
    kernels = [each for each in events["traceEvents"] if each.get("cat") == "kernel"]

    def spans(*words):
        named = (each for each in kernels if any(word in each["name"].lower() for word in words))
        return [(each["ts"], each["ts"] + each["dur"]) for each in named]

    matmuls, collectives = spans("gemm", "nvjet", "cijk"), spans("nccl")
    assert collectives
    beside = (
        any(min(stop, end) - max(start, begin) > 5 for begin, end in collectives) for start, stop in matmuls
    )
    return sum(beside) / len(matmuls)


@pytest.mark.parametrize("backend", ["megatron", "titan"])
@pytest.mark.parametrize(
    ("kind", "model"),
    [
        ("tensor", "model=llama3.2_1B model.ffn_hidden_size=8192"),
        ("expert", "model=qwen3_30B_A3B model.moe.experts=16 model.moe.top_k=2"),
    ],
    ids=["tensor", "expert"],
)
def test_a_trace_shows_the_collectives_beside_matmuls(nccl, backend, kind, model):
    settings = (
        f"backend={backend} {model} model.hidden_size=2048 {TRIAL} data.seq_length=2048 train.global_batch_size=2 "
        f"train.steps=3 profile.start_step=3 profile.steps=1 launch.processes=2 parallel.{kind}=2"
    )
    if backend == "megatron":  # data parallelism's collectives would count too
        settings += " overlap_grad_reduce=false overlap_param_gather=false"
    off, on = (
        matmuls_beside_collectives(nccl(f"{settings} parallel.overlap_{kind}={asked}"))
        for asked in ("false", "true")
    )
    print(
        f"\n{backend}, {kind}: {off:.0%} of the matmuls run beside a collective, and {on:.0%} with the overlap"
    )
    assert on > off + 0.05
