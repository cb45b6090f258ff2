"""Conversations, and a small tokenizer with a chat template."""

import json
import random
import shlex
from pathlib import Path

import tokenizers

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}{{ m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{% endif %}"
)
SFT = "train.task=sft data.cache=cache data.held_out=0 eval.steps=0 model.vocab_size=400 data.seq_length=256"
END = "<|endoftext|>"
_WORDS = ["the", "sum", "of", "one", "two", "and", "is", "end"]


def chat(*turns):
    """The user and the assistant take turns."""
    return {
        "messages": [
            {"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)
        ]
    }


def write_records(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def show_samples(primus, records, overrides="", code=0):
    """The samples of records or of a file as text, with what is trained in brackets. Or else the error."""
    file = records if isinstance(records, str) else write_records("a.jsonl", records)
    source = f"data.files={shlex.quote(file)}" if file else ""
    result = primus(f"data show --json --samples 99 {SFT} {source} {overrides}")
    assert result.code == code, result.err
    if code:
        return result.err
    return [
        "".join(f"[{run['text']}]" if run["trained"] else run["text"] for run in runs)
        for runs in result.json()["samples"]
    ]


def write_tokenizer(folder, template=CHATML, special=("<|im_start|>", "<|im_end|>")):
    """Byte-level BPE of at most 300 tokens. As in Qwen's base models, a turn does not end with `eos_token`."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    text = [" ".join(_WORDS), "user", "assistant"] * 2
    tokenizer.train_from_iterator(text, 300, special_tokens=["<|endoftext|>", *special], show_progress=False)
    Path(folder).mkdir(exist_ok=True)
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|endoftext|>",
        "chat_template": template,
    }
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)


def write_chats(count=60):
    """Conversations of one or two uneven turns, and the overrides that fine-tune on them."""
    draw = random.Random(0)

    def said():
        return " ".join(draw.choices(_WORDS, k=draw.randint(1, 5)))

    write_records(
        "chats.jsonl", [chat(*(said() for _ in range(draw.choice([2, 2, 4])))) for _ in range(count)]
    )
    return (
        f"train.task=sft data.files=chats.jsonl data.tokenizer={write_tokenizer('tokenizer')} "
        "data.seq_length=64 data.held_out=0.1 train.steps=4 train.global_batch_size=4 eval.steps=2"
    )
