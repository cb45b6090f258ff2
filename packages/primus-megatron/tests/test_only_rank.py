"""`launch.only_rank`: one rank of a large layout, with torch's fake process group for the others."""

import pytest
from harness.families import FAMILIES
from harness.tiers import nightly

TRIAL = "checkpoint.enabled=false eval.steps=0 train.steps=3 train.micro_batch_size=1"
LARGE = "launch.nodes=4 launch.processes=8 train.global_batch_size=32"


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("rank", "settings"),
    [
        (0, f"{FAMILIES['qwen3_moe']} parallel.pipeline=2 parallel.expert=4 parallel.tensor=2"),
        nightly(31, "parallel.pipeline=2 parallel.context=2 high_priority_stream_groups=[dp_cp,tp]"),
        nightly(9, "model.num_layers=8 parallel.pipeline=4 parallel.virtual_stages=2 train.precision=bf16"),
        nightly(
            0,
            "model.num_layers=80 model.hidden_size=256 model.num_heads=8 model.num_kv_heads=8 model.vocab_size=128256 "
            "parallel.tensor=8 parallel.pipeline=4 data.mock=true train.precision=bf16",
        ),
    ],
    ids=["first", "last", "middle", "deep"],
)
def test_one_process_takes_the_steps_of_its_rank(train, rank, settings):
    run = train(f"{settings} {TRIAL} {LARGE} launch.only_rank={rank}")
    assert run.column("rank", "rank_started") == [rank]
    assert run.events("run_started")[0]["plan"]["layout"]["world_size"] == 32
    assert run.column("step") == [1, 2, 3]
    assert all(0 < norm < float("inf") for norm in run.column("grad_norm"))
    assert "mean nothing" in run.out + run.err


@pytest.mark.parametrize(
    ("settings", "backend", "cause"),
    [
        (f"{TRIAL} {LARGE} launch.only_rank=32", "megatron", "ranks 0 to 31"),
        ("launch.only_rank=0", "megatron", "checkpoint.enabled=false"),
        ("fake_process_group=true", "megatron", "checkpoint.enabled=false"),
        (f"{TRIAL} launch.only_rank=0 launch.mode=slurm", "megatron", "on this machine"),
        (f"{TRIAL} launch.only_rank=0", "titan", "The megatron backend has it"),
        (f"{TRIAL} launch.only_rank=0", "maxtext", "The megatron backend has it"),
    ],
)
def test_what_cannot_be_tried_is_refused(primus, settings, backend, cause):
    result = primus(f"config check model=tiny {settings}", backend)
    assert (result.code, cause in result.err) == (2, True), result.err
