"""A patch that no run ever calls changes nothing, and may hide that the engine has moved on."""

import pytest
from harness.chats import write_chats
from harness.families import FAMILIES, GEMMA3, SMALL_GEMMA4, plain

from primus_core.backends.registry import require_backend

SHORT = "train.steps=2 eval.steps=1"
# MaxText's tests of two hosts, and those on a GPU, check these.
ELSEWHERE = {"gloo_interface", "whole_rows", "tokamax_gradient", "copy_engine_gather", "run_ahead"}
ONE_STEP = "train.steps=1 eval.steps=0 checkpoint.enabled=false"
FSDP = f"{SHORT} parallel.shard=weights"
# The runs of one list share a folder, so that each after the first resumes.
CASES = {
    "megatron": [
        [f"{SHORT} async_save=true", f"{SHORT} train.steps=3"],
        [FSDP, f"{FSDP} train.steps=3"],
        [f"{SHORT} optimizer.name=muon optimizer.decay_embeddings=false"],
        [f"{FSDP} use_megatron_fsdp=true"],
        [f"{SHORT} train.precision=bf16 optimizer.moment_dtype=bf16 optimizer.gradient_dtype=bf16"],
        [f"{SHORT} parallel.pipeline=2 parallel.schedule=zb-h1"],
        [f"{SHORT} parallel.pipeline=2 parallel.virtual_stages=2 parallel.schedule=zbv"],
        [f"{ONE_STEP} parallel.pipeline=2 model.mtp_layers=1"],
        [f"{ONE_STEP} {plain('qwen3_moe')} train.micro_batch_size=1"],
        ["train.steps=1 eval.steps=0 checkpoint.enabled=false launch.only_rank=1 parallel.tensor=2"],
    ],
    "titan": [
        [f"{SHORT} {FAMILIES['mixtral']} train.kernels=stock parallel.expert=2"],
        [f"{SHORT} model.num_layers=4 parallel.pipeline=2 parallel.virtual_stages=2 parallel.schedule=zbv"],
        [
            f"{SHORT} train.precision=bf16 train.kernels=stock checkpoint.enabled=false optimizer.skip_spikes=6"
        ],
        [f"{SHORT} train.kernels=stock parallel.pipeline=2 parallel.schedule=zb-h1"],
        [f"{SHORT} lora.rank=4 parallel.pipeline=2"],
    ],
    "maxtext": [
        [f"{SHORT} {FAMILIES['llama4_scout']} model.moe.balance_loss=0.1 model.moe.z_loss=0.1"],
        [f"{SHORT} train.precision=bf16 model.qkv_bias=true checkpoint.enabled=false"],
        [f"{SHORT} model.tie_embeddings=true launch.processes=2 parallel.shard=optimizer"],
        [f"{ONE_STEP} {GEMMA3} model.mixers=[attention] model.window=null model.sliding_rope_theta=null"],
        [f"{ONE_STEP} {FAMILIES['deepseek_v3']} train.precision=fp8"],
        [f"{ONE_STEP} {SMALL_GEMMA4} train.precision=bf16"],
        [f"CHATS {ONE_STEP} {plain('qwen3_5')}"],
    ],
}


@pytest.mark.e2e
@pytest.mark.nightly
@pytest.mark.parametrize("backend", CASES)
def test_every_patch_is_called_in_some_run(train, backend):
    called = set()
    for number, runs in enumerate(CASES[backend]):
        for settings in runs:
            own = settings.replace("CHATS", write_chats())
            events = train(own, backend=backend, output=f"run{number}").events("patch")
            here = {event["id"] for event in events if event["status"] == "applied"}
            called |= here - {event["id"] for event in events if event["status"] == "never_called"}
    assert {patch.id for patch in require_backend(backend).patches()} - called <= ELSEWHERE
