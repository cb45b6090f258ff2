"""`optimizer.moment_dtype` and `optimizer.gradient_dtype` on the two PyTorch backends."""

import pytest
import torch
from harness.families import QWEN2, plain
from harness.oracle import assert_follows, replay
from harness.tiers import named, nightly, slow
from torch.distributed.checkpoint import FileSystemReader

from primus_core.checkpoint.store import complete_checkpoints

pytestmark = pytest.mark.parametrize("backend", ["megatron", "titan"])

MOMENTS = "optimizer.moment_dtype=bf16"
GRADIENTS = "train.precision=bf16 optimizer.gradient_dtype=bf16"


def stored_moments(run):
    stored = FileSystemReader(complete_checkpoints(run.folder)[-1].path).read_metadata().state_dict_metadata
    return {each.properties.dtype for name, each in stored.items() if "exp_avg" in name}


@pytest.mark.e2e
@pytest.mark.parametrize(
    "layout",
    named(
        {
            "one-rank": nightly(QWEN2),
            "replicas": nightly("launch.processes=2 parallel.shard=none"),
            "fsdp": nightly(f"{QWEN2} launch.processes=2 parallel.shard=weights"),
            "lora": nightly("lora.rank=4 parallel.tensor=2"),
        }
    ),
)
def test_bf16_moments_stay_near_the_curve_and_resume_to_the_bit(train, backend, layout):
    settings = f"backend={backend} {layout} {MOMENTS} train.steps=6 checkpoint.every=3"
    whole = train(settings, output="whole")
    assert_follows(whole, replay(whole), 0.01)
    assert stored_moments(whole) == {torch.bfloat16}
    resumed = train(f"{settings} checkpoint.from=whole checkpoint.step=3")
    assert resumed.column("grad_norm") == whole.column("grad_norm")[3:]
    assert stored_moments(resumed) == {torch.bfloat16}


@pytest.mark.e2e
@pytest.mark.slow
def test_bf16_moments_on_two_ranks_follow_one_rank(train, backend):
    # The rate of test_nccl.py. A shard may draw other random bits than the whole does.
    settings = f"backend={backend} {MOMENTS} train.steps=4 optimizer.lr=3e-3"
    run, one = train(f"{settings} launch.processes=2 parallel.shard=optimizer"), train(settings)
    assert stored_moments(run) == {torch.bfloat16}
    assert run.column("loss") == pytest.approx(one.column("loss"), abs=1e-4)
    assert run.column("grad_norm") == pytest.approx(one.column("grad_norm"), rel=1e-4)


@pytest.mark.e2e
@pytest.mark.nightly
def test_a_run_may_change_its_moments_dtype(train, backend):
    settings = f"backend={backend} optimizer.decay_steps=9"
    whole = train(f"{settings} train.steps=9")
    for steps, own, dtype in ((3, "", torch.float32), (6, MOMENTS, torch.bfloat16), (9, "", torch.float32)):
        run = train(f"{settings} train.steps={steps} {own}", output="parts")
        assert run.column("loss") == pytest.approx(whole.column("loss")[steps - 3 : steps], abs=0.005)
        assert stored_moments(run) == {dtype}


@pytest.mark.e2e
@pytest.mark.parametrize(
    "layout",
    named(
        {
            "data": slow(f"{QWEN2} launch.processes=2 parallel.shard=optimizer {MOMENTS}"),
            "replicas": nightly("launch.processes=2 parallel.shard=none"),
            "fsdp": nightly("launch.processes=2 parallel.shard=weights"),
            "experts": nightly(
                f"{plain('qwen3_moe')} model.tie_embeddings=true parallel.pipeline=2 parallel.expert=2"
            ),
        }
    ),
)
def test_bf16_gradients_are_used_and_stay_near_the_curve(train, backend, layout):
    settings = (
        f"backend={backend} {layout} {GRADIENTS} train.steps=4 train.micro_batch_size=1 log.layers_every=1"
    )
    run, wide = train(settings), train(f"{settings} optimizer.gradient_dtype=fp32 train.steps=1")
    assert_follows(run, replay(run), 0.03)
    assert 1e-6 < abs(run.column("grad_norm")[0] / wide.column("grad_norm")[0] - 1) < 0.005
    assert run.column("grad_norm", "layers")[0] == pytest.approx(
        wide.column("grad_norm", "layers")[0], rel=0.01
    )
    assert "never_called" not in run.column("status", "patch")


def test_the_projection_counts_the_bytes_saved(primus, backend):
    job = "project memory --model llama3.2_1B --gpus 8 --json parallel.shard=optimizer"
    wide, narrow = (
        primus(f"{job} {own}", backend).json()["ranks"][0] for own in ("", f"{MOMENTS} {GRADIENTS}")
    )
    assert wide["optimizer_bytes"] - narrow["optimizer_bytes"] == 4 * (wide["parameters"] // 8)
    assert wide["gradients_bytes"] - narrow["gradients_bytes"] == 2 * wide["parameters"]


def test_what_cannot_take_effect_is_refused_or_noted(primus, backend):
    refused = primus(f"config check model=tiny {MOMENTS} train.kernels=stock", backend)
    assert (refused.code, "Use auto" in refused.err) == (2, True)
    noted = primus("config check model=tiny optimizer.gradient_dtype=bf16 train.precision=fp32", backend)
    assert (noted.code, "gradient_dtype has no effect" in noted.out + noted.err) == (0, True)
