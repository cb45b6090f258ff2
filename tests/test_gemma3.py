"""Gemma 3 on each engine, against transformers and PEFT."""

import json
import shlex
from itertools import product
from pathlib import Path

import peft
import pytest
import torch
import transformers
from harness.chats import write_chats
from harness.families import GEMMA3
from harness.oracle import (
    ONE_BF16_STEP,
    assert_follows,
    assert_gradients_match,
    open_model,
    replay,
)
from harness.sources import read_json, save_noisy
from harness.tiers import nightly, slow
from safetensors.torch import load_file

from primus_core import ConfigError, load_experiment
from primus_core.model.huggingface import differences

FROM_BASE = "model.from=base model.ffn_hidden_size=24"
TOKENS = torch.arange(3, 30)[None]
pytorch = pytest.mark.parametrize("backend", ["megatron", "titan"])
e2e = pytest.mark.e2e


def save_base(**options):
    save_noisy("base", "gemma3_text", rope_scaling={"rope_type": "linear", "factor": 8.0}, **options)


def logits(model):
    return model(input_ids=TOKENS, use_cache=False).logits


@e2e
@pytorch
def test_it_is_imported_trained_and_exported(train, primus, backend):
    save_base()
    run = train(f"{FROM_BASE} data.tokenizer=bytes", backend=backend)
    curve = replay(run)
    assert_follows(run, curve)
    assert primus(f"export {run.folder} --to out").code == 0
    torch.testing.assert_close(logits(open_model("out")), logits(curve.model), atol=1e-3, rtol=0)


@e2e
@pytorch
@pytest.mark.parametrize(
    "settings",
    [
        "train.recompute=selective",
        slow("parallel.tensor=2"),
        nightly("parallel.pipeline=2 train.recompute=full"),
        nightly("launch.processes=2 parallel.shard=weights"),
        nightly("parallel.context=2"),
        nightly("model.rope_scaling.type=yarn model.rope_scaling.original_positions=8"),
    ],
)
def test_a_preset_follows_transformers_on_each_layout(train, backend, settings):
    run = train(f"{GEMMA3} {settings}", backend=backend)
    assert_follows(run, replay(run))


@e2e
@pytest.mark.slow
@pytorch
def test_bf16_gradients_are_those_of_transformers(train, primus, backend):
    assert_gradients_match(train(f"{GEMMA3} {ONE_BF16_STEP}", backend=backend), primus)


@e2e
@pytest.mark.nightly
@pytorch
def test_fp8_does_not_take_the_fused_swiglu(train, backend):
    run = train(f"{GEMMA3} train.precision=fp8 model.ffn_hidden_size=64 model.head_dim=16", backend=backend)
    ops = run.column("op", "kernel")
    assert ("fp8_linear" in ops, "fp8_swiglu_mlp" in ops) == (True, False)
    assert run.column("loss") == pytest.approx(replay(run).loss, abs=0.15)


@e2e
@pytorch
def test_the_native_initialiser_starts_every_norm_at_zero(train, primus, backend):
    still = "train.steps=1 optimizer.lr=0 optimizer.min_lr=0 eval.steps=0"
    run = train(f"{GEMMA3} model.init=native {still}", backend=backend)
    assert primus(f"export {run.folder} --to out").code == 0
    norms = [each for name, each in load_file("out/model.safetensors").items() if "norm" in name]
    assert (len(norms), torch.cat(norms).abs().max()) == (13, 0)


@e2e
@pytorch
def test_packed_lora_follows_peft_and_is_opened_by_it(train, primus, backend):
    save_base()
    run = train(f"{FROM_BASE} {write_chats()} data.packing=true lora.rank=4", backend=backend)
    curve = replay(run)
    assert_follows(run, curve)
    assert primus(f"export {run.folder} --to adapter").code == 0
    adapted = peft.PeftModel.from_pretrained(open_model("base"), "adapter")
    torch.testing.assert_close(logits(adapted), logits(curve.model), atol=1e-3, rtol=0)


@e2e
def test_the_multimodal_model_keeps_its_tower_through_fine_tuning_and_lora(train, primus):
    save_base(tower=True)
    chats, before = f"{FROM_BASE} {write_chats()} data.packing=true", load_file("base/model.safetensors")
    run = train(chats)
    curve = replay(run)
    assert_follows(run, curve)
    assert primus(f"export {run.folder} --to out").code == 0
    after, tower = load_file("out/model.safetensors"), [name for name in before if "vision" in name]
    assert (read_json("out/config.json")["model_type"], after.keys()) == ("gemma3", before.keys())
    assert tower
    assert all(torch.equal(after[name], before[name]) for name in tower)
    torch.testing.assert_close(logits(open_model("out")), logits(curve.model), atol=1e-3, rtol=0)

    run = train(f"{chats} lora.rank=4")
    assert primus(f"export {run.folder} --to adapter").code == 0
    assert primus(f"export {run.folder} --to merged --merge").code == 0
    adapted = peft.PeftModel.from_pretrained(open_model("base"), "adapter")
    torch.testing.assert_close(logits(adapted), logits(open_model("merged")), atol=1e-4, rtol=0)
    assert not torch.allclose(logits(adapted), logits(open_model("base")), atol=1e-2)


def test_a_multimodal_config_that_leaves_out_the_defaults_is_read_as_the_preset(workdir):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240}
    text |= {
        "num_hidden_layers": 34,
        "sliding_window": 1024,
        "rope_scaling": {"rope_type": "linear", "factor": 8},
    }
    Path("config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    preset = load_experiment(None, ["model=gemma3_4B"]).model
    assert load_experiment(None, ["model.from=."]).model.architecture() == preset.architecture()
    transformers.AutoConfig.from_pretrained(".").save_pretrained(".")  # in the spelling of transformers 5
    assert differences(preset, load_experiment(None, ["model.from=."]).model) == []


@pytest.mark.parametrize(
    "change",
    [
        {"final_logit_softcapping": 30.0},
        {"attn_logit_softcapping": 50.0},
        {"use_bidirectional_attention": True},
    ],
)
def test_soft_caps_and_bidirectional_attention_are_refused_by_name(workdir, change):
    Path("config.json").write_text(json.dumps({"model_type": "gemma3_text"} | change))
    with pytest.raises(ConfigError, match=f"sets {min(change)} to"):
        load_experiment(None, ["model.from=."])


@pytest.mark.parametrize(
    ("backend", "setting"),
    [
        *product(
            ["maxtext", "megatron", "titan"], ["activation=geglu", "post_norms=true", "scale_embeddings=true"]
        ),
        *product(["maxtext", "megatron"], ["query_pre_attn_scalar=7"]),
    ],
)
def test_maxtext_and_the_stock_layers_refuse_its_keys_by_name(primus, backend, setting):
    refused = primus(f"train --dry-run launch.device=cpu train.kernels=stock model.{setting}", backend)
    assert refused.code == 2
    assert f"model.{setting.partition('=')[0]}" in refused.err


@e2e
@pytest.mark.nightly
def test_titans_stock_attention_takes_the_query_scalar(train):
    tuned, stock = (
        train(f"model.query_pre_attn_scalar=2 train.kernels={path}", backend="titan")
        for path in ("auto", "stock")
    )
    assert stock.column("loss") == pytest.approx(tuned.column("loss"), abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("model.sliding_rope_theta=5", "no layer is sliding"),
        ("model=gpt_oss_20B model.activation=geglu", "only to swiglu"),
        ("model=deepseek_v3 model.query_pre_attn_scalar=128", "does not apply"),
    ],
)
def test_a_key_that_no_layer_would_use_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        load_experiment(None, shlex.split(settings))
