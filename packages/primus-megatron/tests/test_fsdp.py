"""`parallel.shard: weights`, on real gloo ranks."""

import pytest
import torch
from harness.chats import write_chats
from harness.commands import events
from harness.families import FAMILIES, smooth
from harness.oracle import assert_follows, open_model, replay
from harness.tiers import nightly, slow

FSDP = "parallel.shard=weights"
TWO = f"{FSDP} launch.processes=2"
# Three ranks divide none of the tensors, and the middle one holds rows of both halves of a gated projection.
THREE = f"{FSDP} launch.processes=3 train.global_batch_size=12 train.micro_batch_size=2"
TIED = "model.qkv_bias=true model.tie_embeddings=true"


@pytest.mark.e2e
@pytest.mark.parametrize(
    "settings",
    [
        slow(f"{THREE} {TIED}"),
        nightly(FSDP),
        nightly(f"{TWO} train.kernels=stock"),
        nightly(f"{TWO} train.recompute=full optimizer.clip_grad=0"),
        nightly(f"{TWO} train.recompute=selective torch_fsdp2_reshard_after_forward=false"),
        nightly(f"{FSDP} parallel.context=2"),
        nightly(f"{FSDP} parallel.tensor=2 launch.processes=4 model.qk_norm=true"),
    ],
)
def test_curve_and_final_weights_equal_transformers(train, primus, settings):
    run = train(settings)
    curve = replay(run)
    assert_follows(run, curve)
    assert "never_called" not in run.column("status", "patch")
    assert primus(f"export {run.folder} --to exported").code == 0
    exported = open_model("exported").state_dict()
    for name, expected in curve.model.state_dict().items():
        if "k_proj.bias" not in name:  # as in test_parity.py
            torch.testing.assert_close(exported[name], expected, atol=1e-4, rtol=0, msg=name)


@pytest.mark.e2e
@pytest.mark.nightly
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_5", TWO),  # its shared expert's gate has one row, which leaves a rank with nothing
        ("mamba2", TWO),
        ("gpt_oss", TWO),
        ("deepseek_v3", f"{FSDP} parallel.tensor=2 launch.processes=4"),
    ],
)
def test_other_families_follow_the_plain_run_and_resume_on_one_rank(train, family, layout):
    model = f"{smooth(family)} optimizer.decay_steps=10"
    whole = train(model)
    first = train(f"{model} {layout} train.steps=5", output="halves")
    before = {field: first.column(field) for field in ("loss", "grad_norm")}
    second = train(f"{model} {FSDP}", output="halves")
    for field, values in before.items():
        assert values + second.column(field) == pytest.approx(whole.column(field), rel=2e-5), field


@pytest.mark.e2e
@pytest.mark.nightly
@pytest.mark.parametrize("saving", ["", "async_save=true"])
def test_bf16_stays_near_the_curve_and_resumes_bit_for_bit(train, saving):
    settings = f"{TWO} {TIED} {saving} train.precision=bf16 train.deterministic=true checkpoint.every=5"
    whole = train(settings, output="whole")
    assert whole.column("loss") == pytest.approx(replay(whole).loss, abs=0.02)
    resumed = train(f"{settings} checkpoint.from=whole checkpoint.step=5")
    for field in ("loss", "grad_norm"):
        assert resumed.column(field) == whole.column(field)[5:]
    refused = train(f"{TIED} checkpoint.from=whole train.steps=12", code=2)
    assert "the checkpoint needs the value weights" in refused.err


@pytest.mark.e2e
@pytest.mark.nightly
def test_packed_conversations_follow_transformers(train):
    run = train(f"{write_chats()} {TWO}")
    assert_follows(run, replay(run))


@pytest.mark.e2e
@pytest.mark.nightly
@pytest.mark.parametrize(
    "settings", [f"{FAMILIES['deepseek_v3']} train.precision=bf16", "train.precision=fp8"]
)
def test_the_native_initialiser_learns(train, settings):
    losses = train(f"{settings} {TWO} model.init=native").column("loss")
    assert losses[-1] < losses[0] - 1


@pytest.mark.e2e
@pytest.mark.nightly
def test_a_rank_holds_its_share_and_little_more(cli):
    """Of 101M parameters on 8 ranks, each keeps 9 bytes with a sharded optimizer, and 2 with FSDP."""
    trial = (
        "train --backend megatron model=tiny data.mock=true data.seq_length=16 launch.device=cpu "
        "model.hidden_size=512 model.ffn_hidden_size=2048 model.num_heads=8 model.num_kv_heads=8 model.head_dim=64 "
        "model.num_layers=24 launch.only_rank=0 launch.processes=8 checkpoint.enabled=false eval.steps=0 "
        "train.steps=2 train.global_batch_size=8"
    )
    peaks = {}
    for shard in ("optimizer", "weights"):
        # Or glibc keeps the layers that were gathered and freed, and they count as held.
        cli(f"{trial} parallel.shard={shard} --output {shard}", MALLOC_MMAP_THRESHOLD_=2**16).ends()
        peaks[shard] = events("step", shard)[-1]["peak_memory"]
    assert peaks["optimizer"] - peaks["weights"] > 6 * 101e6


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (f"{FSDP} parallel.pipeline=2", "parallel.pipeline"),
        (f"{TWO} parallel.shard_ranks=1", "parallel.shard_ranks"),
        (f"{FSDP} lora.quantize=nf4", "quantized weights"),
        (f"{FSDP} optimizer.name=muon", "Muon's state"),
        (f"{FSDP} overlap_grad_reduce=true", "gradient buffers"),
        ("torch_fsdp2_reshard_after_forward=false", "only with parallel.shard weights"),
        ("use_torch_fsdp2=true", "use parallel.shard weights"),
        ("use_megatron_fsdp=true", "only with parallel.shard weights"),
        (f"{FSDP} use_megatron_fsdp=true train.kernels=stock", "Leave use_megatron_fsdp out"),
        (f"{FSDP} fsdp_double_buffer=true", "Megatron-FSDP takes no settings"),
    ],
)
def test_what_it_cannot_do_is_refused(primus, settings, cause):
    result = primus(f"config check model=tiny {settings}")
    assert (result.code, cause in result.err) == (2, True), result.err
