"""Conversations: their forms and files, which tokens are trained, and how they share rows."""

import csv
import functools
import gzip
import io
import json
import shlex
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from harness.chats import CHATML, END, SFT, chat, show_samples, write_records, write_tokenizer
from hypothesis import given, settings
from hypothesis import strategies as st

from primus_core import load_experiment
from primus_core.data import syntax
from primus_core.data.length import with_steps
from primus_core.data.packing import pack
from primus_core.data.prepare import prepared_batches
from primus_core.data.sources import find_sources

PAIRS = [("Größe; 1,5?", 'Say "hi"\nthen 🙂'), ("2", "two")]
PLAIN = [f"User:\n{asked}\nAssistant:\n[{answer}{END}]" for asked, answer in PAIRS]


@pytest.fixture
def show(primus):
    return functools.partial(show_samples, primus)


def experiment(records, overrides=""):
    return load_experiment(
        None, shlex.split(f"{SFT} data.files={write_records('a.jsonl', records)} {overrides}")
    )


def batches(records, overrides=""):
    made = experiment(records, overrides)
    return prepared_batches(find_sources(made), made)


def test_the_targets_are_the_answer_and_its_end_of_turn_token(workdir):
    batch = batches([chat("Q", "ABCD")]).train([0])
    assert batch.targets[batch.loss_mask].tolist() == [*b"ABCD", 256]
    assert batch.tokens[batch.loss_mask].tolist() == [*b"\nABCD"]


def test_masks_go_by_position_and_not_by_token(workdir):
    # The end token ends an answer that is only context, and 0 is also the padding.
    record = chat("a", "\0", "b", "c", "d", "e")
    record["messages"][3]["weight"] = 0
    batch = batches([record]).train([0])
    assert batch.targets[batch.loss_mask].tolist() == [0, 256, *b"e", 256]
    assert batch.targets[~batch.loss_mask].tolist().count(256) == 1


@pytest.mark.parametrize(
    "record",
    [
        chat("Q\n\nx", "A") | {"prompt": "a column that is no whole form"},
        chat([{"type": "text", "text": "Q\n\nx"}], "A"),
        {"conversations": [{"from": "human", "value": "Q\n\nx"}, {"from": "gpt", "value": "A"}]},
        {"instruction": "Q", "input": "x", "output": "A"},
        {"prompt": "Q\n\nx", "completion": "A"} | chat("Q\n\nx", "A"),
        {"prompt": chat("Q\n\nx")["messages"], "completion": [{"role": "assistant", "content": "A"}]},
    ],
)
def test_every_form_gives_the_same_sample(show, record):
    assert show([record]) == [f"User:\nQ\n\nx\nAssistant:\n[A{END}]"]


def test_squad_flat_and_nested(show):
    asked = [{"question": "Q", "answers": [{"text": "A"}, {"text": "B"}]}, {"question": "?", "answers": []}]
    nested = {"version": "v2.0", "data": [{"paragraphs": [{"context": "C", "qas": asked}]}]}
    Path("squad.json").write_text(json.dumps(nested, indent=1))
    flat = {"context": "C", "question": "Q", "answers": {"text": ["A"], "answer_start": [0]}}
    assert show("squad.json") == show([flat]) == [f"User:\nContext: C\n\nQuestion: Q\nAssistant:\n[A{END}]"]


def test_system_prompts_history_and_turns_of_no_weight(show):
    alpaca = {"system": "S", "history": [["a", "b"]], "instruction": "c", "output": "d"}
    skipped = chat("a", "b", "c", "d")
    skipped["messages"][1]["weight"] = 0
    assert show([alpaca, skipped]) == [
        f"System:\nS\nUser:\na\nAssistant:\n[b{END}]\nUser:\nc\nAssistant:\n[d{END}]",
        f"User:\na\nAssistant:\nb{END}\nUser:\nc\nAssistant:\n[d{END}]",
    ]


def _each(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


PROMPT = "{% if add_generation_prompt %}<s>assistant:{% endif %}"
TURNS = ["<s>user:a</s><s>assistant:[b</s>]<s>user:c</s><s>assistant:[d</s>]"]
TEMPLATES = {
    "untagged": (_each("<s>{{ m.role }}:{{ m.content }}</s>") + PROMPT, TURNS),
    "tagged": (
        _each("<s>{{ m.role }}:{% generation %}{{ m.content }}</s>{% endgeneration %}") + PROMPT,
        TURNS,
    ),
    "no generation prompt": (
        _each("<s>{{ m.role }}:{{ m.content }}</s>"),
        ["<s>user:a</s>[<s>assistant:b</s>]<s>user:c</s>[<s>assistant:d</s>]"],
    ),
    "two tokens end a turn": (
        _each("{{ m.role }}:{{ m.content }}<s></s>") + PROMPT.replace("<s>", ""),
        ["user:a<s></s>assistant:[b<s></s>]user:c<s></s>assistant:[d<s></s>]"],
    ),
    "the last question has more than the others": (
        _each("<s>{{ m.role }}:{{ m.content }}{{ '?' if loop.last and m.role == 'user' }}</s>") + PROMPT,
        [
            "<s>user:a?</s><s>assistant:[b</s>]",
            "<s>user:a</s><s>assistant:b</s><s>user:c?</s><s>assistant:[d</s>]",
        ],
    ),
    "always a generation prompt": (_each("<s>{{ m.role }}:{{ m.content }}</s>") + "<s>assistant:", TURNS),
    "a prompt that opens a thought": (
        _each("<s>{{ m.role }}:{{ m.content }}</s>") + PROMPT.replace(":", ":<think>"),
        [
            "<s>user:a</s><s>assistant:<think>[\n</think>\n\nb</s>]",
            "<s>user:a</s><s>assistant:b</s><s>user:c</s><s>assistant:<think>[\n</think>\n\nd</s>]",
        ],
    ),
    "rewrites earlier turns": (
        _each("<s>{{ m.role }}:{{ '~' if loop.last and m.role != 'user' }}{{ m.content }}</s>") + PROMPT,
        [
            "<s>user:a</s><s>assistant:[~b</s>]",
            "<s>user:a</s><s>assistant:b</s><s>user:c</s><s>assistant:[~d</s>]",
        ],
    ),
    "no end of turn": (
        _each("{{ m.role }}:{{ m.content }};") + PROMPT.replace("<s>", ""),
        [f"user:a;assistant:[b;]user:c;assistant:[d;{END}]"],
    ),
}


@pytest.mark.parametrize(("template", "expected"), TEMPLATES.values(), ids=TEMPLATES)
def test_every_turn_is_found_in_any_template(show, template, expected):
    write_tokenizer("tok", template, ["<s>", "</s>"])
    assert show([chat("a", "b", "c", "d")], "data.tokenizer=tok") == expected


@pytest.mark.e2e
def test_tokens_and_masks_equal_those_of_transformers_on_a_tagged_template(workdir):
    import transformers

    tagged = CHATML.replace(
        "{{ m.content }}<|im_end|>",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}",
    )
    record = chat("the sum of é and 🙂", "the sum is é ", "the  other", "the end 🙂")
    expected = transformers.AutoTokenizer.from_pretrained(write_tokenizer("tok")).apply_chat_template(
        record["messages"], chat_template=tagged, return_assistant_tokens_mask=True
    )
    batch = batches([record], "data.tokenizer=tok").train([0])
    # The line break after the last turn is left out.
    assert batch.targets[~batch.padding].tolist() == expected["input_ids"][1:-1]
    assert batch.loss_mask[~batch.padding].tolist() == expected["assistant_masks"][1:-1]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% for m in messages %}", "the chat template of tok cannot be used: line 1"),
        ("hello", "it leaves the assistant's message out"),
        (
            _each("{{ raise_exception('too long') if loop.index > 2 }}{{ m.content }}"),
            "a.jsonl:1: the chat template refuses this conversation: too long",
        ),
    ],
)
def test_templates_run_in_a_sandbox_and_their_failures_are_explained(show, template, message):
    write_tokenizer("tok", template)
    assert message in show([chat("a", "b", "c", "d")], "data.tokenizer=tok", code=2)


def test_long_and_empty_records_are_cut_or_dropped_and_counted(primus):
    write_records(
        "a.jsonl", [chat("a", "b"), chat("a", "b" * 99), chat("a" * 99, "b"), chat("a", " "), chat("a")]
    )
    command = f"data show {SFT} data.files=a.jsonl data.seq_length=24"
    (source,) = primus(f"{command} --json").json()["sources"]
    assert (source["kept"], source["truncated"], source["trained_tokens"]) == (1, 1, 2 + 6)
    out = primus(command).out
    assert f"User:\na\nAssistant:\n[[b{END}]]\n" in out
    assert "5 records: 1 kept whole, 1 truncated, 3 dropped" in out
    assert "1 dropped: the prompt fills data.seq_length (first: a.jsonl:3)" in out
    assert "2 dropped: no answer to train on (first: a.jsonl:4)" in out
    nothing = primus(f"{command} data.seq_length=8")
    assert nothing.code == 2
    assert "a.jsonl has nothing to train on: 3 dropped: the prompt fills" in nothing.err


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "a"}, "none of the known forms (found: text)"),
        ({"messages": "hello"}, "'messages' should hold JSON"),
        ({"messages": [{"role": "user"}]}, "message 1 needs `role` and `content`"),
        ({"messages": [{"role": "asistant", "content": "a"}]}, "message 1 has the role 'asistant'"),
        (chat([{"type": "image"}], "a"), "message 1 has a part that is not text"),
        ({"prompt": "a", "completion": {"a": 4}}, "'completion' should be text, and is {'a': 4}"),
        ({"prompt": "a", "completion": "b"} | chat("a", "c"), "give different conversations"),
        (chat(*"ab" * 1001), "more than 2,000 messages"),
        ({"input_ids": [1, 2]}, "needs 'labels'"),
        ({"input_ids": [1, 400], "labels": [1, 400]}, "holds 400, and model.vocab_size is 400"),
        ({"input_ids": [1, 2], "labels": [2, -100]}, "Do not shift"),
        ({"input_ids": [1, 2], "labels": [1, 2], "position_ids": [[0, 0]] * 3}, "model.rope_sections"),
    ],
)
def test_a_bad_record_is_refused_with_its_line_and_caches_nothing(show, record, message):
    error = show([chat("a", "b"), record], code=2)
    assert "a.jsonl:2: " in error
    assert message in error
    assert [path for path in Path("cache").rglob("*.*") if path.suffix != ".lock"] == []


def _csv(header, rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([*header, *rows])
    return text.getvalue()


RECORDS = [{"prompt": asked, "completion": answer} for asked, answer in PAIRS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
TEXT = st.text('a"\\\n{]é🙂')
FILES = {
    "windows é.JSONL": LINES.replace("\n", "\r\n\r\n").strip().encode("utf-16"),
    "a.jsonl.gz": gzip.compress(LINES.encode("utf-8-sig"), mtime=0),
    "list.json": json.dumps(RECORDS, indent=2).encode(),
    "a.csv": _csv([RECORDS[0]], PAIRS).encode(),
    "excel.csv": _csv(
        [["My data", ""], [], ["Prompt", " COMPLETION"]], [*PAIRS, ["", ""]], delimiter=";"
    ).encode("utf-8-sig"),
    "typed.csv": 'prompt, completion\n"Größe; 1,5?", "Say ""hi""\nthen 🙂"\n2, two'.encode(),
    "a.tsv": _csv([RECORDS[0]], PAIRS, delimiter="\t").encode("utf-16"),
    "messages.csv": _csv([["messages"]], [[json.dumps(chat(*pair)["messages"])] for pair in PAIRS]).encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(show, name):
    Path(name).write_bytes(FILES[name])
    assert show(name) == PLAIN


def test_parquet_and_a_folder_with_a_readme(show):
    Path("data").mkdir()
    Path("data/README.md").write_text("About")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([chat(*pair) for pair in PAIRS]), "data/a.parquet")
    assert show("data") == PLAIN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            'prompt,completion\n"a\nb",c\nd,e,f\n',
            "a.csv:4: this row has 3 cell(s), and the header 2",
        ),
        ("a.csv", 'prompt,completion\na,"b\nc,d\n', "a.csv:2: the quotes in this row do not pair up"),
        ("a.csv", "prompt,completion,Prompt\na,b,c\n", "a.csv:1: the column 'prompt' appears twice"),
        ("a.csv", "question,reply\na,b\n", "a.csv:1: none of the first 20 lines is a header"),
        ("a.json", f"[{LINES}]", "a.json:2: expected a comma"),
        ("a.json", '[\n{"prompt": "a",\n"completion" "b"}]', "a.json:3: this is not valid JSON"),
        ("a.json", '[\n\n{"prompt": "a", "completion": "b"},\n{"x": 1}]', "a.json:4: this record has none"),
        (
            "a.json",
            json.dumps([{"prompt": "a" * 500}]),
            "a.json:1: this record is longer than 400 characters",
        ),
        ("a.jsonl", LINES + "a" * 500, "a.jsonl:3: this record is longer than 400 characters"),
        ("a.jsonl", "\n", "a.jsonl has nothing to train on: no records"),
        ("a.txt", "hello", "a.txt has no conversations"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_files(show, monkeypatch, name, content, message):
    monkeypatch.setattr(syntax, "MAX_RECORD", 400)
    Path(name).write_text(content)
    assert message in show(name, code=2)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(
    st.lists(st.dictionaries(TEXT, TEXT | st.floats(allow_nan=False) | st.none())),
    st.integers(1, 9),
)
def test_a_json_list_reads_the_same_wherever_its_blocks_end(records, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(syntax, "_BLOCK", block)
        found = syntax.json_values(Path("a.json"), io.StringIO(json.dumps(records, indent=1)))
        assert [record for _, record in found] == records


@pytest.mark.e2e
def test_a_hub_dataset_from_a_folder(show, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("datasets").absolute())
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    Path("set").mkdir()
    splits = [{"split": "train", "path": "a.jsonl"}, {"split": "test", "path": "b.jsonl"}]
    configs = [{"config_name": "one", "data_files": splits}, {"config_name": "two", "data_files": "b.jsonl"}]
    Path("set/README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    write_records("set/a.jsonl", RECORDS)
    write_records("set/b.jsonl", RECORDS[1:])
    assert show("", "data.dataset=set data.subset=one") == PLAIN
    assert show("", "data.dataset=set data.subset=one data.split=test") == PLAIN[1:]
    assert show("", "data.dataset=set data.subset=two") == PLAIN[1:]
    assert "Did you mean test?" in show("", "data.dataset=set data.subset=one data.split=tset", code=2)
    assert "['one', 'two']" in show("", "data.dataset=set", code=2)
    leak = show("", "data.dataset=set data.subset=one data.eval_files=set/a.jsonl", code=2)
    assert "set/a.jsonl is part of the split to train on" in leak
    assert show("", "data.dataset=set data.subset=one data.eval_files=set/b.jsonl") == PLAIN
    datasets.Dataset.from_list(RECORDS).save_to_disk("saved")
    assert show("", "data.dataset=saved") == PLAIN


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.integers(1, 50).flatmap(
        lambda room: st.tuples(st.just(room), st.lists(st.integers(1, room), min_size=1))
    )
)
def test_packing_overfills_no_row_and_leaves_no_two_that_could_be_one(case):
    room, lengths = case
    filled = np.sort(np.bincount(pack(np.array(lengths), room), lengths))
    assert 0 < filled[0] <= filled[-1] <= room
    assert len(filled) == 1 or filled[0] + filled[1] > room


def test_packing_is_fixed_for_good_and_tight():
    assert pack(np.array([3, 7, 3, 5, 3, 2, 9]), 10).tolist() == [1, 1, 2, 2, 3, 2, 0]
    lengths = np.random.default_rng(0).integers(50, 2001, 2000)
    assert lengths.sum() / (pack(lengths, 4096).max() + 1) / 4096 > 0.99


@pytest.mark.parametrize("packing", [True, False])
def test_each_pass_holds_every_sample_once_with_its_own_positions(workdir, packing):
    answers = [chr(65 + number) * (1 + number % 7) for number in range(40)]
    data = batches(
        [chat("q", answer) for answer in answers],
        f"data.seq_length=64 data.packing={packing} data.held_out=0.1 eval.steps=1",
    )

    def held(batch):
        found = []
        for row in range(len(batch.tokens)):
            segments = batch.segments[row] if packing else batch.padding[row]
            for segment in np.unique(segments[~batch.padding[row]]):
                span = row, segments == segment
                assert batch.positions[span].tolist() == list(range(span[1].sum()))
                assert bytes(batch.tokens[span].tolist()).startswith(b"User:")
                found.append(bytes(batch.targets[span][batch.loss_mask[span]].tolist()[:-1]).decode())
        assert not batch.loss_mask[batch.padding].any()
        return Counter(found)

    rows = data.train_rows
    assert rows < 18 if packing else rows == 36
    assert held(data.train(range(rows))) == held(data.train(range(rows, 2 * rows))) == Counter(answers[:36])
    assert held(data.eval(range(9))) == Counter(answers[36:])
    assert data.count_tokens(range(rows)) == (~data.train(range(rows)).padding).sum()


@pytest.mark.parametrize(("epochs", "steps"), [(1, 8), (0.1, 1), (2, 15), (0.4, 3)])
def test_epochs_round_up_to_whole_steps(workdir, epochs, steps):
    made = experiment(
        [chat("a", "b")] * 30, f"data.packing=false train.global_batch_size=4 train.epochs={epochs}"
    )
    assert with_steps(made).train.steps == steps


def test_memory_does_not_grow_with_the_records(primus):
    def peak(count):
        Path("big.json").write_text(json.dumps([{"input_ids": [7] * 250, "labels": [7] * 250}] * count))
        tracemalloc.start()
        assert primus(f"data prepare {SFT} data.files=big.json").code == 0
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("primus_core.data.samples._GROUP_RECORDS", 50)
        assert peak(1000) < 1.5 * peak(200)
