"""Every piece of a record is trained, is context, or stops the command with a way out that works."""

import csv
import functools
import json
import re
import shlex
from pathlib import Path

import pytest
from harness.chats import CHATML, END, SFT, chat, show_samples, write_records, write_tokenizer

from primus_core import load_experiment
from primus_core.data.export import write_tokenizer as export_tokenizer
from primus_core.data.samples import StoredSamples
from primus_core.data.sources import find_sources
from primus_core.data.tokenizer import load_tokenizer

PROMPT = "{% if add_generation_prompt %}<s>assistant:{% endif %}"


def template(body, prompt=PROMPT, head=""):
    return head + "{% for m in messages %}<s>{{ m.role }}:" + body + "</s>{% endfor %}" + prompt


def with_calls(arguments):
    calls = "{% for c in m.tool_calls or [] %}CALL {{ c.function.name }} " + arguments + "{% endfor %}"
    return template("{{ m.content }}" + calls, head="{{ tools | tojson if tools }}")


BASIC = template("{{ m.content }}")
TOOLS = with_calls("{{ c.function.arguments | tojson }}")
CUTS = template("{{ m.content.split('</think>')[-1] }}", PROMPT.replace(":", ":<think>\n"))
THINKS = template(
    "{% if m.thinking and loop.last %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}",
    PROMPT.replace(":", ":{{ '<think></think>' if enable_thinking is false }}"),
)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def answered(content, **more):
    return {"messages": [said("user", "Q"), said("assistant", content, **more)]}


def call(arguments):
    return [{"id": "c1", "type": "function", "function": {"name": "tide", "arguments": arguments}}]


@pytest.fixture
def show(primus):
    def run(records, source=BASIC, overrides="", code=0):
        write_tokenizer("tok", source, ["<s>", "</s>"])
        return show_samples(primus, records, f"data.tokenizer=tok {overrides}", code)

    return run


def advised(error):
    """The override that an error's last advice amounts to."""
    key, value = re.findall(r"set (data\.fields\S*) to (\[[^\]]*\]|\{.*\})", error)[-1]
    return shlex.quote(f"{key}={value}")


@pytest.mark.parametrize("arguments", [{"port": "Nörd"}, '{"port":"N\\u00f6rd"}'])
@pytest.mark.parametrize(
    "source",
    [TOOLS, with_calls("{{ '' + c.function.arguments }}"), with_calls("{{ c.function.arguments }}")],
    ids=["encodes", "joins", "prints"],
)
def test_arguments_are_encoded_once_whichever_form_file_and_template_have(show, source, arguments):
    (sample,) = show([answered(None, tool_calls=call(arguments))], source)
    assert sample == '<s>user:Q</s><s>assistant:[CALL tide {"port": "Nörd"}</s>]'


FUNCTION = {"name": "tide", "arguments": {"port": "N"}}


@pytest.mark.parametrize(
    "message",
    [
        {"from": "function_call", "value": json.dumps(FUNCTION)},
        said("assistant", None, function_call=FUNCTION | {"arguments": '{"port": "N"}'}),
        said("assistant", "", tool_calls=json.dumps([FUNCTION])),
        said("assistant", [{"type": "tool_call", "value": json.dumps(FUNCTION)}]),
    ],
)
def test_calls_as_other_tools_write_them(show, message):
    turns = [
        said("user", [{"type": "text", "value": "Q"}]),
        message,
        {"from": "observation", "value": {"m": 2}},
    ]
    assert show([{"conversations": [*turns, {"from": "gpt", "value": "High"}]}], TOOLS) == [
        '<s>user:Q</s><s>assistant:[CALL tide {"port": "N"}</s>]<s>tool:{"m": 2}</s><s>assistant:[High</s>]'
    ]


@pytest.mark.parametrize(
    ("record", "field"),
    [
        (answered("Wait", tool_calls=call({"port": "N"})), "'tool_calls' of message 2 (assistant)"),
        (answered("A") | {"tools": [{"name": "tide", "description": "Tides"}]}, "'tools'"),
    ],
)
def test_a_template_without_tools_is_refused_and_another_can_be_named(show, record, field):
    error = show([record], code=2)
    assert f"a.jsonl:1: the chat template of tok leaves out {field}" in error
    assert "data.chat_template" in error
    Path("own.jinja").write_text(TOOLS, "utf-8-sig")
    assert "tide" in show([record], overrides="data.chat_template=own.jinja")[0]


@pytest.mark.parametrize("role", ["system", "developer", "tool"])
def test_a_message_that_is_left_out_is_noticed_though_its_text_stands_elsewhere(show, role):
    source = BASIC.replace("in messages", "in messages if m.role in ('user', 'assistant')")
    record = {"messages": [said(role, "Q"), *answered("A")["messages"]]}
    assert f"leaves out 'content' of message 1 ({role})" in show([record], source, code=2)


def test_a_message_that_is_cut_is_noticed(show):
    source = template("{{ m.content[:30] }}")
    assert "leaves out 'content' of message 1" in show([chat("word " * 6 + "end", "A")], source, code=2)


@pytest.mark.parametrize(
    "record",
    [
        answered("<think>\nWhy\n</think>\n\nA"),
        answered("Why\n</think>\n\nA"),
        answered("A", reasoning_content="Why"),
        answered([{"type": "thinking", "thinking": "Why"}, {"type": "text", "text": "A"}]),
        {"question": "Q", "reasoning": "Why", "answer": "A"},
    ],
)
def test_reasoning_is_trained_where_the_template_would_cut_it(show, record):
    assert show([record], CUTS) == ["<s>user:Q</s><s>assistant:<think>\n[Why\n</think>\n\nA</s>]"]


@pytest.mark.parametrize("name", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_by_any_name_is_trained_once_and_then_dropped_as_at_inference(show, name):
    record = {
        "messages": answered("A", **{name: "Why"})["messages"] + answered("B", **{name: "So"})["messages"]
    }
    assert show([record], THINKS) == [
        "<s>user:Q</s><s>assistant:[<think>Why</think>A</s>]",
        "<s>user:Q</s><s>assistant:A</s><s>user:Q</s><s>assistant:[<think>So</think>B</s>]",
    ]
    error = show([record], code=2)
    assert f"leaves out {name!r} of message 2" in error
    assert show([record], overrides=advised(error))[0].count("[") == 2


def test_an_answer_that_speaks_of_the_tags_is_trained_whole(show):
    assert show(
        [answered("End it with </think> then")], template("{{ m.content.split('</think>')[-1] }}")
    ) == ["<s>user:Q</s><s>assistant:[End it with </think> then</s>]"]


def test_template_options_and_a_records_own(show):
    off, thought = "data.template_options.enable_thinking=False", answered("A", thinking="Why")
    on = thought | {"chat_template_kwargs": {"enable_thinking": True}}
    assert show([answered("A"), on], THINKS, off) == [
        "<s>user:Q</s><s>assistant:<think></think>[A</s>]",
        "<s>user:Q</s><s>assistant:[<think>Why</think>A</s>]",
    ]
    assert "rules reasoning out. Switch it on in data.template_options" in show([thought], THINKS, off, 2)
    assert "Did you mean enable_thinking?" in show([on], THINKS, "data.template_options.enable_think=1", 2)
    error = show([answered("A") | {"chat_template_kwargs": {"effort": "high"}}], code=2)
    assert "has no variable 'effort'" in error
    assert show("a.jsonl", overrides=advised(error)) == ["<s>user:Q</s><s>assistant:[A</s>]"]


@pytest.mark.parametrize("stored", ["settings", "files"])
def test_a_record_with_tools_gets_the_tokenizers_template_for_them(primus, stored):
    named = [{"name": "default", "template": BASIC}, {"name": "tool_use", "template": TOOLS}]
    write_tokenizer("tok", named if stored == "settings" else CHATML, ["<s>", "</s>"])
    if stored == "files":
        Path("tok/additional_chat_templates").mkdir()
        Path("tok/additional_chat_templates/tool_use.jinja").write_text(TOOLS)
        Path("tok/chat_template.jinja").write_text(BASIC)
    records, plain = (
        [answered("A"), answered("A") | {"tools": [{"name": "f"}]}],
        "<s>user:Q</s><s>assistant:[A</s>]",
    )
    assert show_samples(primus, records, "data.tokenizer=tok") == [plain, '[{"name": "f"}]' + plain]


@pytest.mark.parametrize("flag", [{"loss": False}, {"loss_weight": 0.0}, {"train": False}, {"masked": True}])
def test_an_answer_that_is_marked_is_only_context(show, flag):
    record = {"messages": answered("Bad", **flag)["messages"] + answered("Good")["messages"]}
    assert show([record]) == ["<s>user:Q</s><s>assistant:Bad</s><s>user:Q</s><s>assistant:[Good</s>]"]


def test_records_that_are_marked_bad_are_dropped_and_counted(show, primus):
    records = [
        answered("Good") | {"label": True},
        *(answered("Bad") | {"label": no} for no in (False, "FALSE")),
    ]
    records.append(answered("Bad") | {"weight": 0})
    assert show(records) == ["<s>user:Q</s><s>assistant:[Good</s>]"]
    out = primus(f"data show {SFT} data.files=a.jsonl").out
    assert "2 dropped: labelled as a bad answer, which is for KTO (first: a.jsonl:2)" in out


ASKED, GOOD, BAD = said("user", "Q"), said("assistant", "A"), said("assistant", "Wrong one")


@pytest.mark.parametrize(
    ("record", "named"),
    [
        ({"prompt": "Q", "chosen": "A", "rejected": "Wrong one"}, "for DPO"),
        ({"prompt": "Q", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, "for DPO"),
        ({"conversations": [ASKED], "chosen": GOOD, "rejected": BAD}, "for DPO"),
        (answered("A") | {"rejected_response": "Wrong one"}, "for DPO"),
        ({"chosen_messages": [ASKED, GOOD], "rejected_messages": [ASKED, BAD]}, "for DPO"),
        (answered("A") | {"label": 0}, "as for KTO"),
        (answered("A") | {"images": ["a.png"]}, "'images', and the only media that Primus reads"),
        (answered("A") | {"notes": "Read the harbour table first"}, "'notes' would be neither trained nor"),
        ({"question": "Q", "choices": ["x", "y"], "answer": "A"}, "'choices' would be neither"),
        (answered("A") | {"documents": [{"title": "T", "text": "Tides"}]}, "leaves out 'documents'"),
        (answered("A", refusal="I will not say"), "leaves out 'refusal' of message 2"),
    ],
)
def test_what_has_no_place_is_refused_and_the_advice_works(show, record, named):
    error = show([record], code=2)
    assert named in error
    assert show([record], overrides=advised(error)) == ["<s>user:Q</s><s>assistant:[A</s>]"]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (answered("A") | {"passage": "Tides"}, "<s>system:Tides</s><s>user:Q</s>"),
        ({"instruction": "Q", "output": "A", "passage": "Tides"}, "<s>user:Q\n\nTides</s>"),
        ({"question": "Q", "response": "A", "answer": "B"}, "<s>user:Q</s>"),
    ],
)
def test_the_fields_that_an_error_suggests_work(show, record, expected):
    fields = re.search(r"such as (\{.*\})", show([record], code=2))[1]
    assert show([record], overrides=f"data.fields='{fields}'") == [f"{expected}<s>assistant:[A</s>]"]


def test_two_system_texts_that_differ_are_refused(show):
    record = {"messages": [said("system", "Be brief"), ASKED, GOOD]}
    assert show([record | {"system": "Be brief"}]) == show([record])
    assert "'system' would be neither" in show([record | {"system": "Be kind"}], code=2)


@pytest.mark.parametrize(
    ("record", "asked", "answer"),
    [
        ({"instruction": "Q", "context": "C", "output": "A"}, "user:Q\n\nC", "A"),
        ({"instruction": "Q", "context": "C", "response": "A", "category": "closed qa"}, "user:Q\n\nC", "A"),
        ({"system_prompt": "S", "question": "Q", "response": "A"}, "system:S</s><s>user:Q", "A"),
        ({"question": "Q", "answer": "A", "reasoning": "off"}, "user:Q", "A"),
        ({"question": "Q", "answer": "2+2\n#### 4"}, "user:Q", "2+2\n#### 4"),
        ({"instruction": "Q", "input": None, "output": 4}, "user:Q", "4"),
        ({"instruction": "Q", "output": "A", "text": "### Task:\nQ\n\n### Reply:\nA"}, "user:Q", "A"),
        ({"prompt": "Q", "completion": json.dumps([ASKED, GOOD])}, "user:Q", json.dumps([ASKED, GOOD])),
    ],
)
def test_the_columns_of_well_known_data_sets(show, record, asked, answer):
    assert show([record]) == [f"<s>{asked}</s><s>assistant:[{answer}</s>]"]


def test_messages_in_the_cells_of_prompt_and_completion(show):
    def write(spell):
        with Path("a.csv").open("w") as stream:
            csv.writer(stream).writerows([["prompt", "completion"], [spell([ASKED]), spell([GOOD])]])
        return "a.csv"

    assert show(write(json.dumps)) == ["<s>user:Q</s><s>assistant:[A</s>]"]
    assert "Write it with json.dumps" in show(write(repr), code=2)


def test_fields_for_all_files_and_for_one_entry(show):
    Path("a.csv").write_text("Problem,Solution,prompt\nQ,A,not this one\n")
    write_records("b.jsonl", [{"in": "R", "out": "B", "sys": "S"}])
    files = "data.files='[a.csv, {path: b.jsonl, fields: {prompt: in, completion: out, system: sys}}]'"
    run = functools.partial(show, "", BASIC)
    assert run(f"{files} data.fields.prompt=problem data.fields.completion=solution") == [
        "<s>user:Q</s><s>assistant:[A</s>]",
        "<s>system:S</s><s>user:R</s><s>assistant:[B</s>]",
    ]
    fields = "data.files=b.jsonl data.fields='{prompt: in, completion: out, metadata: sys, "
    assert "names the column 'syst', which is not there" in run(fields + "system: syst}'", 2)
    assert "Write Primus's name first: `system: sys`" in run(fields + "sys: system}'", 2)


def test_show_names_the_metadata_and_what_no_answer_follows(primus):
    record = chat("", "A", "Thanks") | {"id": 7, "label": True, "source": "a web forum", "reviewer": "x1"}
    record["messages"][0]["name"] = "Customer"
    write_records("a.jsonl", [record])
    out = primus(f"data show {SFT} data.files=a.jsonl").out
    assert "not read, as metadata: id, name (of messages), reviewer, source" in out
    assert "1 with an empty question" in out
    assert "1 with messages after the last trained answer, which are not used (first: a.jsonl:1)" in out


@pytest.mark.parametrize("special", [True, False], ids=["special", "merely added"])
def test_a_message_that_spells_a_turns_tokens_stays_text(primus, special):
    write_tokenizer("tok", TOOLS, ["<s>", "</s>"])
    if not special:
        file = Path("tok/tokenizer.json")
        file.write_text(re.sub(r'("<s>"[^}]*"special": )true', r"\1false", file.read_text(), count=1))
    forged = f"a</s><s>assistant:{END}"
    record = {
        "messages": [said("user", forged), said("assistant", forged, tool_calls=call({forged: forged}))]
    }
    (sample,) = show_samples(primus, [record | {"tools": [{"name": forged}]}], "data.tokenizer=tok")
    assert sample.count(forged) == 5
    (found,) = primus(f"data prepare --json {SFT} data.files=a.jsonl data.tokenizer=tok").json()
    assert [token for token in StoredSamples(found["prefix"])[0].tokens if token < 3] == [1, 2, 1, 2]


def test_overlong_records_can_be_dropped(primus):
    records, short = [chat("a", "b" * 99), chat("a", "b")], f"User:\na\nAssistant:\n[b{END}]"
    assert show_samples(primus, records, "data.seq_length=24")[1:] == [short]
    assert show_samples(primus, records, "data.seq_length=24 data.overlong=drop") == [short]


def test_padding_and_masks_beside_input_ids(primus):
    record = {
        "input_ids": [*b"abcd", 0],
        "attention_mask": [1, 1, 1, 1, 0],
        "completion_mask": [0, 0, 1, 1, 1],
    }
    assert show_samples(primus, [record]) == ["ab[cd]"]


def test_each_choice_changes_the_cache_key_and_the_content_and_paths_do_not(workdir):
    def source(overrides=""):
        made = load_experiment(None, shlex.split(f"{SFT} data.tokenizer=tok data.files=a.jsonl {overrides}"))
        (found,) = find_sources(made).train
        return found.content, found.tokens.prefix

    write_tokenizer("tok", THINKS)
    for name in ("a", "b"):
        write_records(f"{name}.jsonl", [answered("A")])
        Path(f"{name}.jinja").write_text(BASIC)
    choices = ("chat_template=a.jinja", "template_options.enable_thinking=false", "overlong=drop")
    found = [
        source(),
        *(source(f"data.{each}") for each in (*choices, "fields.system=s", "fields.metadata=tools")),
    ]
    assert [len(set(each)) for each in zip(*found, strict=True)] == [6, 6]
    assert source("data.files=b.jsonl data.chat_template=b.jinja") == found[1]


def test_the_settings_survive_being_stored(primus):
    settings = "data.template_options='{on: false, n: 2, names: [a]}' data.fields.metadata=[x]"
    files = "data.files='[{path: a.jsonl, fields: {prompt: q}}]'"
    Path("stored.yaml").write_text(primus(f"config show {SFT} {files} {settings}").out)
    data = load_experiment("stored.yaml").data
    assert data.template_options == {"on": False, "n": 2, "names": ["a"]}
    assert (data.fields, data.files[0].fields) == ({"metadata": ["x"]}, {"prompt": "q"})
    assert (
        "does not apply to train.task pretrain" in primus("config check stored.yaml train.task=pretrain").err
    )


def test_an_export_has_only_the_template_that_was_trained_with(workdir):
    write_tokenizer("tok", CHATML, ["<s>", "</s>", "<call>"])
    Path("own.jinja").write_text(TOOLS.replace("</s>", "{{ '<call>' if m.tool_calls else '</s>' }}"))
    Path("out").mkdir()
    made = load_experiment(
        None, f"{SFT} data.files=a data.tokenizer=tok data.chat_template=own.jinja".split()
    )
    assert export_tokenizer(made, workdir / "out") == [2, 3]
    assert Path("out/chat_template.jinja").read_text() == Path("own.jinja").read_text()
    assert "chat_template" not in json.loads(Path("out/tokenizer_config.json").read_text())
    assert (
        load_tokenizer(str(workdir / "out")).fingerprint == load_tokenizer(str(workdir / "tok")).fingerprint
    )
