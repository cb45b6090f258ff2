"""Generated conversations under every chat template that TRL ships, with transformers as the oracle."""

import importlib.util
import itertools
import json
import os
import random
import re
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from harness.chats import write_tokenizer

from primus_core import ConfigError, load_experiment
from primus_core.data import export
from primus_core.data.chat import Chat
from primus_core.data.columns import Columns
from primus_core.data.conversations import read_conversation
from primus_core.data.records import Record
from primus_core.data.tokenizer import load_tokenizer, write_byte_tokenizer

pytestmark = pytest.mark.e2e  # for the time that importing transformers takes

TEMPLATES = sorted(Path(importlib.util.find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
CONVERSATIONS = int(os.environ.get("CONVERSATIONS", 6))  # for each template
SPECIAL = re.compile(r"<\|[\w/]+\|?>|<\w+\|>|<\uff5c[^\uff5c]+\uff5c>|<\w+_of_\w+>|</?s>|\[/?INST\]")
WORD = re.compile(r"w\d+w")
EOS = "</s>"


def sentencepiece():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = tokenizers.decoders
    tokenizer.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse()])
    return tokenizer, [chr(code) for code in range(9, 127)] + list("é🙂")


def byte_level():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer, tokenizers.pre_tokenizers.ByteLevel.alphabet()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Two kinds of tokenizer, with every template's special tokens and with merges across a prompt's end."""
    import transformers

    special = sorted({token for path in TEMPLATES for token in SPECIAL.findall(path.read_text())})
    made = []
    for kind in (byte_level, sentencepiece):
        (tokenizer, alphabet), folder = kind(), tmp_path_factory.mktemp(kind.__name__)
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=400, initial_alphabet=alphabet, show_progress=False
        )
        tokenizer.train_from_iterator(
            ["assistant\nw1", "model\nw1", "\n\n", "\n\nw1", ": w1", "think>\n"] * 3, trainer
        )
        tokenizer.add_special_tokens(special)
        tokenizer.save(str(folder / "tokenizer.json"))
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": EOS, "bos_token": "<s>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        made.append((folder, load_tokenizer(str(folder)), transformers.AutoTokenizer.from_pretrained(folder)))
    return made


@pytest.fixture(autouse=True)
def _fixed_date(monkeypatch):
    class Fixed(datetime):
        now = classmethod(lambda cls: cls(2025, 1, 1))

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Fixed)


def generate(draw, source, plain, forgeries):
    """A conversation as transformers takes it. Each of its pieces has a word that no other has."""
    words = (f"w{number}w" for number in itertools.count(1))
    has = {name: not plain and draw.random() < 0.4 for name in ("system", "tools", "reasoning", "forgery")}
    forged = [draw.choice(forgeries)] if has["forgery"] and forgeries else []
    inline = draw.random() < 0.4

    def text():
        middle = draw.choice([" ", "\n\n", ' "é" 🙂 ', " \\ & <b> ", *forged * 3])
        return draw.choice(["", "", "", "\n", " "]) + next(words) + middle + next(words)

    def answer(content, **more):
        if has["reasoning"] and draw.random() < 0.8:
            if inline:
                content = f"<think>\n{text()}\n</think>\n\n{content}"
            else:
                more["reasoning_content"] = text()
        return {"role": "assistant", "content": content, **more}

    messages, name = [{"role": "system", "content": text()}] * has["system"], next(words)
    for _ in range(draw.randint(1, 3)):
        messages.append({"role": "user", "content": text()})
        if has["tools"] and draw.random() < 0.7:
            calls = [
                {"id": f"call{len(messages):04}{at}", "type": "function"}
                | {"function": {"name": name, "arguments": {"port": text(), "days": at}}}
                for at in range(draw.choice([1, 1, 1, 2]))
            ]
            messages.append(answer(draw.choice(["", "", "", text()]), tool_calls=calls))
            messages += [{"role": "tool", "tool_call_id": call["id"], "content": text()} for call in calls]
        messages.append(answer(text()))
    properties = {
        name: {"type": kind, "description": "x"} for name, kind in (("port", "string"), ("days", "integer"))
    }
    schema = {
        "name": name,
        "description": next(words),
        "parameters": {"type": "object", "properties": properties},
    }
    options = (
        {"enable_thinking": draw.random() < 0.7}
        if "enable_thinking" in source and draw.random() < 0.6
        else {}
    )
    return messages, [{"type": "function", "function": schema}] if has["tools"] else None, options


def arguments_as_text(message):
    calls = [
        call
        | {
            "function": call["function"]
            | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
        }
        for call in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls} if calls else message


def content_as_parts(message):
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def as_a_file_might_have_it(draw, message):
    if "reasoning_content" in message:
        name = draw.choice(["reasoning_content", "thinking", "reasoning"])
        message = {name if key == "reasoning_content" else key: value for key, value in message.items()}
    return draw.choice([dict, arguments_as_text, content_as_parts])(message)


def words_in(value):
    return set(WORD.findall(value if isinstance(value, str) else json.dumps(value)))


def without_reasoning(message):
    return [message["content"].rpartition("</think>")[2], message.get("tool_calls")]


def inference(oracle, messages, tools, options):
    """The prompts that transformers gives, in the first spelling of which the template loses nothing."""
    import jinja2

    forged = bool(SPECIAL.search(json.dumps(messages, ensure_ascii=False)))
    answers = [at for at, each in enumerate(messages) if each["role"] == "assistant"]
    for spell in (dict, arguments_as_text, content_as_parts):
        spelled = list(map(spell, messages))

        def apply(end, spelled=spelled, **how):
            return oracle.apply_chat_template(spelled[:end], tools=tools, return_dict=False, **options, **how)

        try:
            prompts = [
                apply(at, add_generation_prompt=True, sanitize_control_tokens=forged) for at in answers
            ]
            wholes = [oracle.decode(apply(at + 1)) for at in answers]
        except (jinja2.TemplateError, TypeError, AttributeError):
            continue
        texts = [oracle.decode(each) for each in prompts]
        if all(
            words_in([tools, messages[before + 1 : at]]) <= words_in(prompt)
            and words_in(without_reasoning(messages[at])) <= words_in(whole)
            and not re.search(r"\{'(port|type)'", whole)  # as Python prints an object
            for before, at, prompt, whole in zip([-1, *answers], answers, texts, wholes, strict=False)
        ):
            return list(zip(answers, prompts, texts, wholes, strict=True))
    return None


def trained_turns(samples):
    for tokens, trained, *_ in samples:
        edges = np.flatnonzero(np.diff([0, *trained, 0]))
        for start, end in edges.reshape(-1, 2):
            yield tokens[:start].tolist(), tokens[start:end].tolist()


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
def test_transformers_reads_the_byte_tokenizer_beside_any_model(tmp_path, model_type):
    import transformers

    write_byte_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    text = "".join(map(chr, range(256))) + " né 🙂"
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text) == list(text.encode())


def test_transformers_tokenizes_with_an_export_as_training_did(workdir):
    import transformers

    source = Path(write_tokenizer(workdir / "tok"))
    tokenizer, steps = tokenizers.Tokenizer.from_file("tok/tokenizer.json"), tokenizers.pre_tokenizers
    tokenizer.pre_tokenizer = steps.Sequence([steps.Split("h", "isolated"), tokenizer.pre_tokenizer])
    tokenizer.save("tok/tokenizer.json")
    config = source / "tokenizer_config.json"
    config.write_text(config.read_text().replace("PreTrainedTokenizerFast", "GPT2Tokenizer"))
    Path("out").mkdir()
    Path("out/config.json").write_text('{"model_type": "llama"}')
    export.write_tokenizer(load_experiment(None, ["data.tokenizer=tok"]), workdir / "out")
    trained = load_tokenizer(str(source)).encode(["the"])[0].tolist()
    assert len(trained) == 3
    assert transformers.AutoTokenizer.from_pretrained("out").encode("the") == trained


def test_trl_ships_its_templates():
    assert len(TEMPLATES) > 100


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_nothing_vanishes_and_each_turn_follows_the_prompt_of_inference(folders, path):
    draw, source = random.Random(path.name), path.read_text()
    code = re.sub(r"(?s)\{#.*?#\}", "", source)
    folder, tokenizer, oracle = draw.choice(folders)
    (folder / "chat_template.jinja").write_text(source)
    oracle.chat_template = source
    chat = Chat(str(folder), tokenizer)
    # transformers' own defence adds spaces under SentencePiece, and does not hide a token from the template.
    forgeries = [
        each for each in (EOS, *SPECIAL.findall(source)) if "channel" not in each and "byte" in folder.name
    ]
    for number in range(CONVERSATIONS):
        messages, tools, options = generate(draw, code, not number, forgeries)
        fields = {"messages": [as_a_file_might_have_it(draw, each) for each in messages], "tools": tools}
        record, columns = Record("a:1", fields | {"chat_template_kwargs": options}), Columns({})
        expected = inference(oracle, messages, tools, options)
        try:
            rendered = chat.render(record, read_conversation(record, columns), columns)
        except ConfigError as refusal:
            check_refusal(str(refusal), expected, messages)
            assert number, "a plain conversation suits every template"
            continue
        assert expected, rendered
        turns = list(trained_turns(sample for each in chat.encode(rendered) for sample in each))
        assert [oracle.decode(context) for context, _ in turns] == [text for _, _, text, _ in expected]
        assert [context for context, _ in turns] == [prompt for _, prompt, _, _ in expected]
        for (_, tokens), (at, _, prompt, whole) in zip(turns, expected, strict=True):
            text = oracle.decode(tokens)
            assert words_in(text) == words_in(messages[at]), text
            assert (prompt[-12:] + text).count("<think>") <= 1, text
            assert tokens[-1] in chat.stop_ids or not chat.template.end_of_turn, text
            if (
                whole.startswith(prompt)
                and words_in(messages[at]) <= words_in(whole)
                and "think>" not in prompt[-12:]
            ):
                assert (whole + EOS).startswith(prompt + text), text


def check_refusal(refusal, expected, messages):
    """It names the way out, and transformers would have failed, lost something or ruled the reasoning out."""
    assert "data.chat_template" in refusal
    if expected:
        number = int(re.search(r"message (\d+)", refusal)[1])
        ((prompt, whole),) = [(text, whole) for at, _, text, whole in expected if at == number - 1]
        reasoning = words_in(messages[number - 1]) - words_in(without_reasoning(messages[number - 1]))
        assert reasoning, refusal
        if "rules reasoning out" in refusal:
            assert prompt.rstrip().endswith(("</think>", "<channel|>")), refusal
        else:
            assert not reasoning <= words_in(whole), refusal
            assert not prompt.rstrip().endswith("<think>"), refusal
