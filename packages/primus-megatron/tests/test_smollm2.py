"""A published model with its own tokenizer and chat template. These tests download it."""

import json
import re
from pathlib import Path

import peft
import pytest
import torch
import transformers
from harness.chats import chat, write_records

pytestmark = [pytest.mark.e2e, pytest.mark.nightly]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE = Path(__file__).parents[3] / "examples/finetuning"
HELD = [json.loads(line) for line in (EXAMPLE / "held_out.jsonl").read_text().splitlines()]
TICKET = r"ORDER \d x \w+ \(\w+\)"


def held_out_prompts():
    tokenizer = transformers.AutoTokenizer.from_pretrained("adapter", padding_side="left")
    asked = [chat(each["prompt"])["messages"] for each in HELD]
    return tokenizer, tokenizer.apply_chat_template(
        asked, add_generation_prompt=True, padding=True, return_tensors="pt"
    )


def open_base():
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


@torch.no_grad()
def assistant_loss(model, conversations):
    """With transformers' own mask, from the model's template with tags around the assistant's turns."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tagged = tokenizer.chat_template.replace(
        " + message['content'] + '<|im_end|>' + '\n'}}",
        "}}{% if message['role'] == 'assistant' %}{% generation %}{{ message['content'] + '<|im_end|>' }}"
        "{% endgeneration %}{% else %}{{ message['content'] + '<|im_end|>' }}{% endif %}{{ '\n' }}",
    )
    total = count = 0
    for each in conversations:
        encoded = tokenizer.apply_chat_template(
            each["messages"], chat_template=tagged, return_assistant_tokens_mask=True, return_tensors="pt"
        )
        tokens, mask = encoded["input_ids"], encoded["assistant_masks"].bool()
        total += model(tokens, labels=tokens.masked_fill(~mask, -100)).loss.item() * mask.sum().item()
        count += mask.sum().item()
    return total / count


@pytest.mark.parametrize(
    "rows", ["train.global_batch_size=1", "train.global_batch_size=2 data.packing=false"]
)
def test_the_first_loss_equals_transformers(train, rows):
    records = [
        chat("What is 2 + 2?", "It is 4.", "And café in English?", "Coffee ☕"),
        chat("Hi", "Hello!\nWelcome."),
    ]
    Path("first.yaml").write_text(
        f"model: {{from: {MODEL}}}\ndata: {{files: {write_records('a.jsonl', records)}, seq_length: 128, held_out: 0}}"
    )
    settings = "train.task=sft train.epochs=1 eval.steps=0 checkpoint.enabled=false launch.device=cpu"
    run = train(f"{settings} {rows}", file="first.yaml")
    expected = assistant_loss(open_base(), records)
    assert run.column("loss") == pytest.approx([expected], abs=1e-3)


def test_the_base_model_learns_to_end_its_turn_from_the_example(train, primus):
    base = MODEL.removesuffix("-Instruct")
    run = train(f"launch.device=cpu model.from={base} data.tokenizer={MODEL}", file=EXAMPLE / "lora.yaml")
    assert primus(f"export {run.folder} --to adapter").code == 0
    tuned = peft.AutoPeftModelForCausalLM.from_pretrained("adapter", dtype=torch.float32)
    tokenizer, prompts = held_out_prompts()
    settings = transformers.GenerationConfig.from_pretrained("adapter", max_new_tokens=40)
    said = tuned.generate(**prompts, generation_config=settings)[:, prompts["input_ids"].size(1) :]
    assert said.size(1) < 16
    assert all(re.fullmatch(rf"{TICKET}(<\|im_end\|>)+", answer) for answer in tokenizer.batch_decode(said))


def test_the_examples_go_from_sft_through_dpo_to_an_answer(train, primus):
    sft = train("launch.device=cpu eval.steps=0", file=EXAMPLE / "lora.yaml")
    dpo = train(f"launch.device=cpu model.from={sft.folder}", file=EXAMPLE / "dpo.yaml")
    first, *_, last = dpo.column("accuracy", "eval")
    assert first < 7 / 8 <= last
    asked = '--prompt "I would like two sodas." --temperature 0 --max-tokens 16'
    before, after = (primus(f"generate {run.folder} {asked}").out for run in (sft, dpo))
    assert "ORDER 2 x soda (large)" in after
    assert "(large)" not in before


def test_the_example_teaches_the_model_and_peft_loads_it(train, primus):
    run = train("launch.device=cpu", file=EXAMPLE / "lora.yaml")
    assert primus(f"export {run.folder} --to adapter").code == 0
    assert primus(f"export {run.folder} --to merged --merge").code == 0
    tuned = peft.PeftModel.from_pretrained(open_base(), "adapter")
    loss = assistant_loss(tuned, [chat(*each.values()) for each in HELD])
    assert run.column("loss", "eval")[1:] == pytest.approx([loss], abs=1e-4)

    tokenizer, prompts = held_out_prompts()

    def answers():
        said = tuned.generate(**prompts, max_new_tokens=16, do_sample=False)[
            :, prompts["input_ids"].size(1) :
        ]
        return tokenizer.batch_decode(said, skip_special_tokens=True)

    given = answers()
    assert all(re.fullmatch(TICKET, answer) for answer in given)
    assert sum(answer == each["completion"] for answer, each in zip(given, HELD, strict=True)) >= 6
    with tuned.disable_adapter():
        assert not any("ORDER" in answer for answer in answers())
    merged, tokens = transformers.AutoModelForCausalLM.from_pretrained("merged"), prompts["input_ids"][:1]
    torch.testing.assert_close(merged(tokens).logits, tuned(tokens).logits, atol=1e-3, rtol=0)
