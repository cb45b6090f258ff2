"""The forms that fine-tuning records take, each read as a conversation."""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from primus_core.data.records import Record, text_in

type Message = dict[str, Any]

# Each turn is rendered with all before it, so the time grows with the square of this.
MAX_MESSAGES = 2000
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "observation": "tool",
}


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None

    def answers(self) -> list[int]:
        """The indexes of the messages to train on."""
        return [
            index
            for index, message in enumerate(self.messages)
            if message["role"] == "assistant"
            and index  # a greeting that opens a conversation answers nothing
            and message.get("weight", 1)
            and (message["content"].strip() or message.get("tool_calls"))
        ]


def unnested(record: Record) -> Iterator[Record]:
    """The record itself, or each question of a file in SQuAD's own nesting."""
    match record.fields:
        case {"data": [{"paragraphs": _}, *_] as articles}:
            for article in articles:
                yield from unnested(Record(record.place, article if isinstance(article, dict) else {}))
        case {"paragraphs": list(paragraphs)}:
            for paragraph in paragraphs:
                match paragraph:
                    case {"context": context, "qas": list(asked)} if all(
                        isinstance(each, dict) for each in asked
                    ):
                        yield from (Record(record.place, each | {"context": context}) for each in asked)
                    case _:
                        raise record.error("each of SQuAD's paragraphs needs a context and a list of qas")
        case _:
            yield record


def read_conversation(record: Record) -> Conversation:
    fields = record.fields
    # Tables give every record every column, so an empty one is a form that this record does not have.
    present = [form for form in FORMS if all(name in fields for name in form)]
    filled = [form for form in present if fields[form[0]] not in (None, "")] or present[:1]
    if not filled:
        raise record.error(
            f"this record has none of the known forms (found: {', '.join(list(fields)[:10]) or 'no fields'}). "
            f"Expected the fields {'; or '.join(' and '.join(form) for form in FORMS)}."
        )
    messages, *others = (FORMS[form](record) for form in filled)
    if any(other != messages for other in others):
        names = " and ".join(repr(form[0]) for form in filled)
        raise record.error(f"{names} give different conversations. Keep the fields of one form.")
    if len(messages) > MAX_MESSAGES:
        raise record.error(f"this conversation has more than {MAX_MESSAGES:,} messages")
    if fields.get("system") and [message["role"] for message in messages[:1]] != ["system"]:
        messages.insert(0, _said("system", _text(record, "system")))
    return Conversation(messages, listed(record, "tools") or None if fields.get("tools") else None)


def listed(record: Record, field: str) -> list[Any]:
    """A list, which a CSV holds as JSON."""
    value = _parsed(record, field)
    if not isinstance(value, list):
        raise record.error(
            f"{field!r} should be a list, and is {'null' if value is None else repr(value)[:40]}"
        )
    return value


def _parsed(record: Record, field: str) -> Any:
    value = record.fields[field]
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise record.error(f"{field!r} should hold JSON, and is {value[:40]!r}") from None


def _said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _text(record: Record, field: str) -> str:
    return text_in(record, field, record.fields[field])


def _messages(record: Record, field: str) -> list[Message]:
    return [_message(record, number, each) for number, each in enumerate(listed(record, field), 1)]


def _message(record: Record, number: int, given: Any) -> Message:
    fields = (
        {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    )
    speaker = fields.pop("role", None) or fields.pop("from", None)
    content = fields.pop("content", fields.pop("value", "" if "tool_calls" in fields else None))
    if speaker is None or content is None:
        raise record.error(f"message {number} needs `role` and `content`, or `from` and `value`")
    if (role := _ROLES.get(str(speaker).lower())) is None:
        raise record.error(f"message {number} has the role {speaker!r}. Expected one of {', '.join(_ROLES)}.")
    if fields.get("weight", 1) not in (0, 1):
        raise record.error(f"the weight of message {number} should be 0 or 1")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise record.error(f"message {number} has a part that is not text")
        content = "".join(text_in(record, "text", part.get("text")) for part in content)
    return fields | _said(role, text_in(record, "content", content))


def _completion(record: Record) -> list[Message]:
    def side(field: str, role: str) -> list[Message]:
        whole = isinstance(record.fields[field], list)
        return _messages(record, field) if whole else [_said(role, _text(record, field))]

    prompt = [
        each | {"weight": 0} if each["role"] == "assistant" else each for each in side("prompt", "user")
    ]
    return prompt + side("completion", "assistant")


def _alpaca(record: Record) -> list[Message]:
    messages = []
    for pair in listed(record, "history") if record.fields.get("history") else []:
        if not isinstance(pair, list) or len(pair) != 2:
            raise record.error("'history' should be a list of [question, answer] pairs")
        asked, answer = (text_in(record, "history", each) for each in pair)
        messages += [_said("user", asked), _said("assistant", answer)]
    given = "" if record.fields.get("input") is None else _text(record, "input")
    asked = "\n\n".join(filter(None, [_text(record, "instruction"), given]))
    return [*messages, _said("user", asked), _said("assistant", _text(record, "output"))]


def _squad(record: Record) -> list[Message]:
    match _parsed(record, "answers"):
        case {"text": [first, *_]} | [{"text": first}, *_]:
            answer = text_in(record, "answers", first)
        case {"text": []} | []:
            answer = ""
        case _:
            raise record.error("""'answers' should look like {"text": ["..."]} or [{"text": "..."}]""")
    asked = f"Context: {_text(record, 'context')}\n\nQuestion: {_text(record, 'question')}"
    return [_said("user", asked), _said("assistant", answer)]


FORMS: dict[tuple[str, ...], Callable[[Record], list[Message]]] = {
    ("messages",): lambda record: _messages(record, "messages"),
    ("conversations",): lambda record: _messages(record, "conversations"),
    ("instruction", "output"): _alpaca,
    ("prompt", "completion"): _completion,
    ("context", "question", "answers"): _squad,
}
