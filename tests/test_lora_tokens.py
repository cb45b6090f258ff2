"""LoRA on tokens that the base never learnt, and on a base that also reads images, against PEFT."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
import yaml
from harness.chats import chat, write_chats, write_records
from harness.oracle import assert_follows, open_model, replay
from harness.sources import read_json, save_model
from harness.tiers import nightly, slow
from safetensors.torch import load_file

pytestmark = pytest.mark.e2e

START, END = 1, 2
TOKENS = torch.arange(40)[None]


@pytest.fixture
def tune(train):
    Path("tune.yaml").write_text(
        "model: {from: base}\nlora: {rank: 4}\ntrain: {precision: fp32, micro_batch_size: 1}\n"
        "optimizer: {lr: 1e-2, min_lr: 1e-3, warmup_steps: 2}\nlaunch: {device: cpu}"
    )
    chats = write_chats()
    return lambda settings="", **options: train(f"{chats} {settings}", file="tune.yaml", **options)


@torch.no_grad()
def base_without_chat_tokens(**changes):
    """As in a published base model, their rows are those of a token that never occurs."""
    model = save_model("base", **changes)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight[[START, END]] = layer.weight[3].clone()
    model.save_pretrained("base")


@pytest.mark.parametrize(
    ("tied", "settings"),
    [
        nightly(False, "parallel.tensor=2 train.recompute=full"),
        slow(True, "parallel.pipeline=2"),
        nightly(True, ""),
        nightly(False, "parallel.pipeline=2"),
        nightly(True, "parallel.pipeline=2 launch.processes=4 overlap_grad_reduce=true"),
        nightly(True, "parallel.pipeline=2 parallel.virtual_stages=2 parallel.tensor=2 logit_dtype=fp32"),
        nightly(True, "parallel.context=2 data.packing=false"),
        slow(True, "backend=titan parallel.pipeline=2"),
        nightly(False, "backend=titan parallel.tensor=2 launch.processes=4"),
        nightly(True, "backend=titan parallel.pipeline=2 parallel.virtual_stages=2 parallel.schedule=zbv"),
    ],
)
def test_added_and_unlearnt_tokens_train_as_in_peft_and_resume_on_another_layout(
    tune, primus, tied, settings
):
    base_without_chat_tokens(vocab_size=272, tie_word_embeddings=tied, num_hidden_layers=4)
    run = tune(f"{settings} checkpoint.every=2", output="whole")
    size = len(transformers.AutoTokenizer.from_pretrained("tokenizer"))
    assert yaml.safe_load(Path("whole/experiment.yaml").read_text())["lora"]["tokens"] == [
        START,
        END,
        *range(272, size),
    ]
    curve = replay(run)
    assert_follows(run, curve)
    assert f"resize_token_embeddings({size})" in primus("export whole --to adapter").err
    assert primus("export whole --to merged --merge").code == 0
    tokens = torch.tensor([[START, 5, END, *range(265, size)]])
    by_itself = peft.AutoPeftModelForCausalLM.from_pretrained("adapter", dtype=torch.float64)
    for model in (by_itself, open_model("merged")):
        torch.testing.assert_close(model(tokens).logits, curve.model(tokens).logits, atol=1e-3, rtol=0)
    kept = " ".join(each for each in settings.split() if each.startswith(("data.", "backend")))
    resumed = tune(f"{kept} checkpoint.from=whole checkpoint.step=2")
    assert resumed.column("loss") == pytest.approx(run.column("loss")[2:], abs=1e-5)


@pytest.mark.slow
def test_a_base_that_never_learnt_to_end_a_turn_learns_to(tune, primus):
    base_without_chat_tokens(initializer_range=0.3)
    write_records("chats.jsonl", [chat("one", "the end"), chat("two", "the sum")] * 8)
    run = tune("train.steps=50 train.global_batch_size=1 lora.rank=16 eval.steps=0")
    assert "never learnt <|im_start|>, <|im_end|>" in run.out + run.err
    assert "GenerationConfig.from_pretrained" in primus(f"export {run.folder} --to adapter").err
    model = peft.PeftModel.from_pretrained(open_model("base"), "adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained("adapter")
    prompt = tokenizer.apply_chat_template(
        chat("two")["messages"], add_generation_prompt=True, return_tensors="pt"
    )
    settings = transformers.GenerationConfig.from_pretrained("adapter", max_new_tokens=9)
    said = model.generate(**prompt, generation_config=settings)[0, prompt["input_ids"].size(1) :]
    assert tokenizer.decode(said) == "the sum<|im_end|>"


@pytest.mark.slow
def test_a_run_that_began_without_token_rows_goes_on_without_them(tune):
    base_without_chat_tokens()
    whole = tune("lora.tokens=[] checkpoint.every=2", output="whole")
    resumed = tune("checkpoint.from=whole checkpoint.step=2")
    assert resumed.column("loss") == whole.column("loss")[2:]


def test_rows_that_the_base_lacks_cannot_be_left_out(tune):
    save_model("base", vocab_size=272)
    assert "no row for token 272" in tune("lora.tokens=[]", code=2).err
    assert "model.vocab_size" in tune("lora.tokens=[9999]", code=2).err


@pytest.mark.parametrize("family", ["qwen3_5_text", nightly("llama4_text")])
def test_both_exports_are_for_the_class_that_the_base_names(tune, primus, family):
    theirs = save_model("base", family, tower=True)
    Path("base/preprocessor_config.json").write_text(json.dumps({"patch_size": 16}))
    run = tune("lora.tokens=[2] train.steps=2 eval.steps=0")
    assert type(theirs).__name__ in primus(f"export {run.folder} --to adapter").err
    assert primus(f"export {run.folder} --to merged --merge").code == 0
    before = theirs(TOKENS).logits
    whole, report = type(theirs).from_pretrained("merged", output_loading_info=True)
    assert not any(report.values())
    assert read_json("merged/config.json")["architectures"] == [type(theirs).__name__]
    assert read_json("merged/preprocessor_config.json") == {"patch_size": 16}
    assert (whole(TOKENS).logits - before).abs().max() > 0.1
    for model in (
        peft.PeftModel.from_pretrained(theirs, "adapter"),
        peft.AutoPeftModel.from_pretrained("adapter"),
    ):
        torch.testing.assert_close(model(TOKENS).logits, whole(TOKENS).logits, atol=1e-4, rtol=0)
        assert not [
            name for name, _ in model.named_parameters() if "lora" in name and "language_model" not in name
        ]
    old, new = load_file("base/model.safetensors"), load_file("merged/model.safetensors")
    assert old.keys() == new.keys()
    tower = [name for name in old if "language_model" not in name and "lm_head" not in name]
    assert tower
    assert all(torch.equal(old[name], new[name]) for name in tower)


@pytest.mark.nightly
def test_token_rows_train_in_bf16_beside_split_experts_and_merge_in_fp32(tune, primus):
    base_without_chat_tokens(family="qwen3_moe", router_aux_loss_coef=0.0)
    settings = "train.precision=bf16 parallel.expert=2 checkpoint.every=2"
    whole = tune(settings, output="whole")
    assert whole.column("loss") == pytest.approx(replay(whole).loss, abs=0.05)
    assert (
        tune(f"{settings} checkpoint.from=whole checkpoint.step=2").column("loss") == whole.column("loss")[2:]
    )
    assert primus("export whole --to merged --merge --dtype fp32").code == 0
    old, new = (load_file(f"{folder}/model.safetensors")["lm_head.weight"] for folder in ("base", "merged"))
    assert (old != new).any(1).nonzero().flatten().tolist() == [START, END]
