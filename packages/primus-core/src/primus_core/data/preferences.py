"""The forms that preference records take. Each answer becomes a prompt with a completion, as SFT reads them."""

import copy
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from primus_core.config.data import ANSWERS, QUESTIONS
from primus_core.data.batch import Sample
from primus_core.data.columns import VERDICTS, Columns
from primus_core.data.conversations import Conversation, holds_messages
from primus_core.data.records import Record

type Fields = dict[str, Any]

_PAIRS = (
    ("chosen", "rejected"),
    ("chosen_messages", "rejected_messages"),
    ("chosen_response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),
)
_DIALOGUES = ("messages", "conversations")
_TOKENS = ("prompt_ids", "chosen_ids", "rejected_ids")
FORMS = [*_PAIRS, _TOKENS]
"""For telling a CSV's header."""
_ASKING = ("system", "developer", "user", "human")
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")
_VERDICTS = {"true": 1, "1": 1, "false": 0, "0": 0, "-1": 0}
# How far to look for a record with another prompt.
_NEIGHBOURS = 64


def pair(record: Record) -> list[Fields]:
    """The chosen answer, then the rejected one."""
    if all(map(record.has, _TOKENS)):
        return [_tokenized(record, name) | _without(record, *_TOKENS) for name in _TOKENS[1:]]
    names = next((each for each in _PAIRS if record.fields.keys() >= {*each}), None)
    if not names:
        return _against_own_answer(record)
    record = _unwrapped(record)
    rest, (chosen, rejected) = _without(record, *names), (_answer(record, name) for name in names)
    if any(isinstance(each, list) and each and _speaker(each[0]) in _ASKING for each in (chosen, rejected)):
        shared = _prompt_turns(record, names, chosen, rejected)
        # Data sets keep the question, or the chosen conversation, beside the two whole ones.
        copies = [
            name
            for name in _DIALOGUES
            if record.has(name) and record.listed(name) in (chosen, chosen[:shared])
        ]
        if others := [name for name in _DIALOGUES if record.has(name) and name not in copies]:
            raise record.error(_two_prompts(others[0], names))
        if record.has("prompt") and not _repeats(record, chosen[:shared]):
            raise record.error(_two_prompts("prompt", names))
        rest = _without(record, *names, *_DIALOGUES)
        return [rest | {"prompt": each[:shared], "completion": each[shared:]} for each in (chosen, rejected)]
    if dialogue := next(filter(record.has, _DIALOGUES), None):
        rest = _without(record, *names, dialogue) | {"prompt": _before_answer(record, dialogue, chosen)}
    elif not any(map(record.has, (*QUESTIONS, "input"))):
        return [rest | each for each in _without_prompt(record, names, chosen, rejected)]
    elif not any(map(record.has, QUESTIONS)):
        rest = _without(record, *names, "input") | {"prompt": record.fields["input"]}
    asked = next(name for name in QUESTIONS if Record("", rest).has(name))
    # `instruction` and `output` are a form that goes before any other, as are `prompt` and `completion`.
    return [
        rest | {"output" if asked == "instruction" else "completion": each} for each in (chosen, rejected)
    ]


def labelled(record: Record) -> list[Fields]:
    """The answer with a `label` of 1 or 0. Of a whole conversation, the label is about the last answer."""
    name = next(filter(record.has, VERDICTS), None)
    if name is None and any(record.fields.keys() >= {*each} for each in _PAIRS):
        raise record.error(
            "this is a preference pair, and train.task kto takes single answers. Set it to dpo."
        )
    if name is None:
        raise record.error(
            "train.task kto needs a 'label' that is true for a good answer and false for a bad one. "
            "If another column has it, name that in data.fields, such as {label: liked}."
        )
    label = _VERDICTS.get(str(record.fields[name]).strip().lower().removesuffix(".0"))
    if label is None:
        raise record.error(f"{name!r} should be true or false, and is {repr(record.fields[name])[:40]}")
    fields = _without(record, *VERDICTS) | {"label": label}
    dialogue = next(filter(record.has, _DIALOGUES), None)
    if not dialogue or any(map(record.has, ANSWERS)):
        return [fields]
    *before, answer = record.listed(dialogue)
    if _speaker(answer) in _ASKING:
        raise record.error(
            f"the label is about the last of {dialogue!r}, which is no answer of the assistant"
        )
    return [_without(Record("", fields), dialogue) | {"prompt": before, "completion": [answer]}]


def mismatched(samples: list[Sample], at: int, room: int) -> Sample:
    """That sample's prompt, with the answer of the nearest one that has another prompt."""
    own, start = samples[at], _answer_start(samples[at])
    nearest = [at + step * distance for distance in range(1, _NEIGHBOURS) for step in (-1, 1)]
    neighbours = (samples[each] for each in nearest if 0 <= each < len(samples))
    differing = (
        each
        for each in neighbours
        if not np.array_equal(each.tokens[: _answer_start(each)], own.tokens[:start])
    )
    other = next(differing, own)
    prompt, answer = own.select(slice(start)), other.select(slice(_answer_start(other), None))
    joined = Sample(np.append(prompt.tokens, answer.tokens), np.append(prompt.trained, answer.trained))
    return joined.select(slice(room))


def after_splitting(columns: Columns) -> Columns:
    """`data.fields` chooses a form by naming its fields, and these are gone from what `pair` and `labelled` give."""
    rest = copy.copy(columns)
    rest.sources = {
        name: column for name, column in columns.sources.items() if name not in (*_DIALOGUES, *ANSWERS)
    }
    return rest


def with_untrained_history(record: Record, conversation: Conversation) -> Conversation:
    """SFT trains the answers in Alpaca's `history`, and a preference is about the last alone."""
    earlier = 2 * len(record.listed("history")) + (conversation.messages[0]["role"] == "system")
    messages = [
        each | {"weight": 0} if at < earlier and each["role"] == "assistant" else each
        for at, each in enumerate(conversation.messages)
    ]
    return conversation._replace(messages=messages)


def _answer_start(sample: Sample) -> int:
    return int(sample.trained.argmax())


def _without(record: Record, *names: str) -> Fields:
    return {name: value for name, value in record.fields.items() if name not in names}


def _tokenized(record: Record, name: str) -> Fields:
    prompt, answer = record.listed(_TOKENS[0]), record.listed(name)
    return {"input_ids": prompt + answer, "completion_mask": [0] * len(prompt) + [1] * len(answer)}


def _unwrapped(record: Record) -> Record:
    """OpenAI's form has the messages and the tools inside `input`."""
    inner = record.parsed("input") if record.has("preferred_output") and record.has("input") else None
    return Record(record.place, _without(record, "input") | inner) if isinstance(inner, dict) else record


def _answer(record: Record, name: str) -> list[Any] | str:
    """Its messages, or its text."""
    value = record.fields[name]
    if isinstance(value, str) and re.match(r"""\s*\{\s*["'](role|from|content|value)["']\s*:""", value):
        parsed = record.parsed(name)  # one message, in a CSV's cell
        value = parsed if holds_messages(parsed, answer=True) else value
    if isinstance(value, dict):
        return [value]
    listed = holds_messages(value, answer=True) or holds_messages(value, answer=False)
    return record.listed(name) if listed else record.text(name)


def _prompt_turns(record: Record, names: tuple[str, str], chosen: Any, rejected: Any) -> int:
    """How many messages open both conversations. Each keeps at least one of its own."""
    shared = len(_common_start(chosen[:-1], rejected[:-1]))
    if not shared or any(_speaker(each[shared]) in _ASKING for each in (chosen, rejected)):
        raise record.error(
            f"{names[0]!r} and {names[1]!r} should be the same conversation up to an answer of the assistant, "
            f"and message {shared + 1} is no such answer in both"
        )
    return shared


def _repeats(record: Record, turns: Sequence[Any]) -> bool:
    """Whether `prompt` says nothing that these messages do not."""
    if holds_messages(record.fields["prompt"], answer=False):
        return all(each in turns for each in record.listed("prompt"))
    said = (str(value) for each in turns if isinstance(each, dict) for value in each.values())
    return " ".join(record.text("prompt").split()) in " ".join(" ".join(said).split())


def _two_prompts(name: str, names: tuple[str, str]) -> str:
    return (
        f"{names[0]!r} and {names[1]!r} open with a prompt of their own, and {name!r} holds another. "
        f"Set data.fields.metadata to [{name}] to leave it out."
    )


def _before_answer(record: Record, dialogue: str, chosen: list[Any] | str) -> list[Any]:
    """The dialogue, without the chosen answer where it ends with that."""
    *before, last = turns = record.listed(dialogue)
    repeated = isinstance(last, dict) and (chosen == [last] or chosen in last.values())
    return before if repeated and _speaker(last) in ("assistant", "gpt") else turns


def _speaker(message: Any) -> str:
    return str(message.get("role") or message.get("from")).lower() if isinstance(message, dict) else ""


def _common_start(one: Any, other: Any) -> Any:
    """Of two lists, or of two texts."""
    differing = (at for at, (mine, theirs) in enumerate(zip(one, other, strict=False)) if mine != theirs)
    return one[: next(differing, min(len(one), len(other)))]


def _against_own_answer(record: Record) -> list[Fields]:
    """ms-swift's form: a conversation that ends with the chosen answer, and the rejected one beside it."""
    dialogue = next(filter(record.has, _DIALOGUES), None)
    other = next((name for name in ("rejected_messages", "rejected_response") if name in record.fields), None)
    own = dialogue or next(filter(record.has, ANSWERS), None)
    if not (own and other):
        kto = " With a 'label' for each answer, set train.task to kto." * any(map(record.has, VERDICTS))
        found = ", ".join(list(record.fields)[:10]) or "no fields"
        raise record.error(
            f"train.task dpo needs 'chosen' and 'rejected' (found: {found}). "
            f"Name the columns that hold them in data.fields, such as {{chosen: better, rejected: worse}}.{kto}"
        )
    fields = (
        _without(record, other) if other == "rejected_response" and dialogue else _without(record, other, own)
    )
    whole = record.listed(own)[-1:] if other == "rejected_response" and dialogue else record.fields[own]
    return pair(Record(record.place, fields | {"chosen": whole, "rejected": record.fields[other]}))


def _without_prompt(record: Record, names: tuple[str, str], chosen: Any, rejected: Any) -> list[Fields]:
    """Two texts that begin alike: transcripts as in Anthropic's HH-RLHF, or a sentence with two endings."""
    if isinstance(chosen, str) and isinstance(rejected, str):
        if all(_SPEAKER.match(each) for each in (chosen, rejected)):
            dialogues = _transcript(chosen), _transcript(rejected)
            shared = _prompt_turns(record, names, *dialogues)
            return [{"prompt": each[:shared], "completion": each[shared:]} for each in dialogues]
        if start := re.sub(r"\s*\S*\Z", "", _common_start(chosen, rejected)):
            return [
                {"prompt": start, "completion": each[len(start) :].lstrip()} for each in (chosen, rejected)
            ]
    raise record.error(
        f"this pair has no prompt, and {names[0]!r} and {names[1]!r} do not begin alike. "
        "Name the column that holds it in data.fields, such as {prompt: problem}."
    )


def _transcript(text: str) -> list[Fields]:
    _, *parts = _SPEAKER.split(text)
    return [
        {"role": speaker, "content": said} for speaker, said in zip(parts[0::2], parts[1::2], strict=True)
    ]
