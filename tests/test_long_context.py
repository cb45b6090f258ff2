"""Context parallelism for every mixer, and tensor parallelism for the recurrent ones, against transformers."""

import pytest
from harness.chats import write_chats, write_records
from harness.families import FAMILIES, MAMBA2, QWEN2, plain
from harness.hybrid import ZEBRA
from harness.oracle import assert_follows, replay
from harness.tiers import named, nightly, slow

pytestmark = pytest.mark.e2e

CONTEXT, TENSOR = "parallel.context=2", "parallel.tensor=2"
# The context ranks cannot share three heads, so they split the queries.
ODD = "model.hidden_size=24 model.num_heads=3 model.num_kv_heads=1 model.head_dim=8"
# At the usual rate this model magnifies rounding a thousandfold, on one rank too.
ONE_KEY_HEAD = f"{plain('qwen3_5')} model.delta_net.key_heads=1 optimizer.lr=2e-3"
TITAN = "backend=titan"
COMPILED = f"{TITAN} compile.enable=true compile.backend=aot_eager"

PACKED = {
    "heads": f"{QWEN2} {CONTEXT}",
    "heads-titan": slow(f"{QWEN2} {CONTEXT} {TITAN}"),
    "queries": slow(f"{ODD} {CONTEXT} {TITAN}"),
    "delta-net": slow(f"{plain('qwen3_5')} {CONTEXT} {TITAN}"),
    "delta-net-megatron": slow(f"{plain('qwen3_5')} {CONTEXT}"),
    "mamba-titan": slow(f"{MAMBA2} {CONTEXT} {TITAN}"),
    "mamba": slow(f"{MAMBA2} {CONTEXT} train.recompute=selective"),
    "heads-and-queries": slow(f"{plain('gpt_oss')} model.num_heads=6 parallel.context=4"),
    "chunks": nightly(f"{plain('llama4_scout')} {ODD} {CONTEXT} parallel.expert=2"),
    "latent": nightly(f"{plain('deepseek_v3')} {CONTEXT} {TITAN} train.recompute=full"),
    "pipeline": nightly(f"{ODD} {CONTEXT} parallel.pipeline=2"),
    "kernel": nightly(f"{ODD} {CONTEXT} train.kernels=triton train.steps=1 train.global_batch_size=2 eval.steps=0"),
    "compiled": nightly(f"{ZEBRA} model.mamba.groups=1 {CONTEXT} {COMPILED}"),
}  # fmt: skip
WHOLE_ROWS = {
    "mamba-tensor": slow(f"{MAMBA2} {TENSOR}"),
    "mamba-tensor-context": slow(f"{plain('mamba2')} {TENSOR} {CONTEXT} {TITAN}"),
    "mamba-odd-state": nightly(f"{MAMBA2} model.mamba.state_dim=7 {CONTEXT}"),
    "delta-net-tensor-context": slow(f"{plain('qwen3_5')} {TENSOR} {CONTEXT} train.recompute=selective"),
    "delta-net-tensor": slow(f"{ONE_KEY_HEAD} {TENSOR} {TITAN}"),
    "hybrid-tensor-fsdp": nightly(f"{ZEBRA} {TENSOR} launch.processes=4 parallel.shard=weights"),
    "chunks": nightly(f"{plain('llama4_scout')} {ODD} {CONTEXT} {TITAN}"),
    "repeated-keys": nightly(f"model.num_kv_heads=1 {CONTEXT} train.recompute=full"),
}


@pytest.mark.parametrize("settings", named(PACKED))
def test_packed_rows_give_the_curve_of_each_sample_alone(train, settings):
    run = train(f"{write_chats()} {settings}")
    assert_follows(run, replay(run))


@pytest.mark.parametrize("settings", named(WHOLE_ROWS))
def test_pretraining_follows_transformers(train, settings):
    run = train(f"{settings} train.steps=4")
    assert_follows(run, replay(run))


@pytest.mark.nightly
def test_masked_documents_and_their_balance_loss_follow_one_rank(train):
    model = f"{FAMILIES['qwen3_5']} model.moe.balance_loss=0.1 data.document_masking=true train.steps=3"
    texts = [{"text": "a document " * (1 + number % 3) + str(number)} for number in range(200)]
    model += f" data.files={write_records('texts.jsonl', texts)} data.tokenizer=bytes"
    one, split = train(model), train(f"{model} {CONTEXT} {TENSOR}")
    for field in ("loss", "grad_norm", "balance_loss"):
        assert split.column(field) == pytest.approx(one.column(field), rel=2e-5), field


@pytest.mark.nightly
@pytest.mark.parametrize("backend", ["megatron", "titan"])
@pytest.mark.parametrize("name", ["qwen3_5", "mamba2"])
def test_a_recurrent_model_resumes_without_its_tensor_ranks(train, name, backend):
    model = f"{FAMILIES[name]} optimizer.decay_steps=6 train.steps=6 eval.steps=0 backend={backend}"
    whole = train(model)
    train(f"{model} {TENSOR} train.steps=3", output="halves")
    assert train(model, output="halves").column("loss") == pytest.approx(whole.column("loss")[3:], abs=1e-4)


@pytest.mark.nightly
@pytest.mark.parametrize("backend", ["megatron", "titan"])
def test_lora_on_a_split_mamba_follows_one_rank(train, backend):
    model = f"{MAMBA2} {write_chats()} lora.rank=4 backend={backend}"
    one, split = train(model), train(f"{model} {TENSOR}")
    for field in ("loss", "grad_norm"):
        assert split.column(field) == pytest.approx(one.column(field), rel=2e-5), field


def test_more_ranks_than_a_recurrence_has_heads_are_refused(primus):
    check = (
        "config check backend=megatron model=mamba2_130M data.mock=true launch.device=cpu parallel.tensor=2"
    )
    result = primus(f"{check} parallel.context=8")
    assert result.code == 2
    assert "8 does not divide Mamba's heads on a tensor rank (12). The nearest that does is 6" in result.err
    assert primus(f"{check} parallel.context=6 data.seq_length=1536").code == 0
