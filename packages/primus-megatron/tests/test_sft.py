"""Fine-tuning on the real Megatron, against transformers run on one sample at a time."""

import shlex

import numpy as np
import pytest
import torch
import transformers
from harness.chats import chat, write_chats, write_records
from harness.families import FAMILIES, QWEN2, plain
from harness.oracle import assert_follows, mean_loss, open_model, replay, samples_of
from harness.tiers import nightly, slow

from primus_core import load_experiment
from primus_core.data.prepare import prepared_batches
from primus_core.data.sources import find_sources

pytestmark = pytest.mark.e2e

INTERPRETED = (
    "model.num_layers=1 train.steps=2 train.global_batch_size=1 train.micro_batch_size=1 eval.steps=0 "
    "lora.rank=4 train.kernels=triton"
)


@pytest.mark.slow
def test_a_qwen2_learns_to_answer_and_to_stop(train, primus):
    settings = write_chats()
    write_records("chats.jsonl", [chat("one", "the end"), chat("two", "the sum")] * 8)
    run = train(f"{QWEN2} {settings} train.epochs=24")
    data = run.events("run_started")[0]["data"]
    assert run.column("step")[-1] == data["train_rows"] * 24 / 4
    assert sum(run.column("tokens")) == data["train_tokens"] * 24
    assert "no adapter to merge" in primus(f"export {run.folder} --to out --merge").err
    assert primus(f"export {run.folder} --to out").code == 0
    tokenizer, model = transformers.AutoTokenizer.from_pretrained("out"), open_model("out")
    assert model.config.model_type == "qwen2"
    for asked, answer in (("one", "the end"), ("two", "the sum")):
        prompt = tokenizer.apply_chat_template(
            chat(asked)["messages"], add_generation_prompt=True, return_tensors="pt"
        )
        said = model.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].size(1) :]
        assert tokenizer.decode(said) == answer + "<|im_end|>"


@pytest.mark.parametrize(
    "settings",
    [
        QWEN2,
        slow(
            f"{QWEN2} model.num_layers=4 parallel.pipeline=2 parallel.virtual_stages=2 train.recompute=full"
        ),
        slow(f"{QWEN2} data.packing=false train.kernels=stock"),
        slow(f"{plain('qwen3_5')} parallel.pipeline=2"),
        nightly(f"{plain('mamba2')} parallel.pipeline=2"),
        nightly(f"{QWEN2} parallel.pipeline=2 pipeline_model_parallel_layout='Ett|L'"),
        nightly(f"{QWEN2} parallel.tensor=2 parallel.pipeline=2"),
        nightly(f"{QWEN2} data.packing=false parallel.context=2"),
        nightly(f"{QWEN2} {INTERPRETED}"),
        nightly(f"{plain('deepseek_v3')} parallel.tensor=2"),
        nightly(plain("gpt_oss")),
        nightly(plain("llama4_scout")),
    ],
    ids=lambda settings: settings[:22] + "..." + settings[-30:],
)
def test_the_curve_is_that_of_each_sample_alone(train, settings):
    run = train(f"{write_chats()} {settings}")
    assert_follows(run, replay(run))


@pytest.mark.parametrize(
    "layout", ["", nightly("parallel.tensor=2"), nightly("parallel.expert=2 train.recompute=full")]
)
def test_packed_steps_equal_unpacked_ones_with_the_experts_balanced(train, layout):
    settings = f"{FAMILIES['deepseek_v3']} {write_chats(12)} data.held_out=0 eval.steps=0 {layout}"
    settings += " model.moe.balance_loss=0.5 model.moe.bias_update_rate=0.05 train.micro_batch_size=1"
    experiment = load_experiment("small.yaml", shlex.split(settings))
    rows = prepared_batches(find_sources(experiment), experiment).train_rows
    assert rows < 12
    # Each step is then two whole passes.
    packed = train(f"{settings} train.global_batch_size={2 * rows}")
    split = "parallel.context=2" if "expert" in layout else ""
    apart = train(
        f"{settings} train.global_batch_size=24 train.micro_batch_size=3 data.packing=false {split}"
    )
    for field in ("loss", "grad_norm", "balance_loss", "tokens"):
        assert packed.column(field) == pytest.approx(apart.column(field), rel=2e-5), field


def test_the_balance_loss_is_taken_for_each_sample_and_weighs_as_its_trained_tokens(train):
    run = train(
        f"{FAMILIES['qwen3_moe']} {write_chats()} model.moe.balance_loss=0.5 train.steps=1 eval.steps=0"
    )
    experiment = load_experiment(run.folder / "experiment.yaml")
    batch = prepared_batches(find_sources(experiment), experiment).train(range(4))
    replay(run)
    model, total = open_model(run.folder / "oracle"), 0
    for tokens, _, mask, _ in samples_of(batch):
        for logits in model(tokens[None], output_router_logits=True).router_logits:
            scores = logits.softmax(-1)
            picks = torch.zeros_like(scores).scatter(-1, scores.topk(2).indices, 1 / 2)
            total = total + 4 * (picks.mean(0) * scores.mean(0)).sum() * mask.sum() / batch.loss_mask.sum()
    (mean_loss(model, batch) + 0.5 * total).backward()
    assert run.column("balance_loss") == pytest.approx([total.item() / 2], rel=1e-5)
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    assert run.column("grad_norm") == pytest.approx([norm.item()], rel=1e-5)


@pytest.mark.slow
def test_records_with_three_position_axes(train):
    settings, draw = f"{plain('qwen3_5')} {write_chats()}", np.random.default_rng(0)
    records = []
    for length in draw.integers(8, 30, 30):
        tokens, positions = (
            draw.integers(300, size=length).tolist(),
            draw.integers(40, size=(3, length)).tolist(),
        )
        records.append({"input_ids": tokens, "labels": [-100] * 4 + tokens[4:], "position_ids": positions})
    write_records("chats.jsonl", records)
    run = train(settings)
    assert_follows(run, replay(run))
    write_records("chats.jsonl", [each | {"position_ids": each["position_ids"][:1] * 3} for each in records])
    assert train(settings).column("loss") != pytest.approx(run.column("loss"), abs=1e-3)


@pytest.mark.parametrize("setting", ["train.kernels=stock", "attention_dropout=0.1"])
def test_what_cannot_keep_samples_apart_is_refused(train, setting):
    assert "Set data.packing to false" in train(f"{write_chats()} {setting}", code=2).err
