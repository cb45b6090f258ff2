"""What a rendered text leaves out of a conversation. Only the text is consulted, so any template will do."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from primus_core.data.columns import is_metadata, strings_in
from primus_core.data.conversations import Conversation
from primus_core.data.messages import THOUGHT, Message
from primus_core.data.template import STAND_IN

OWN_KEYS = frozenset(("role", "content", "reasoning_content", "tool_calls", "weight"))


def omitted_from_message(message: Message, text: str, *, trained: bool) -> str | None:
    """The first key of a message that `text` does not show. An earlier turn's reasoning need not be there."""
    if len(message) == 2 and message["content"] in text:
        return None
    return next((key for key, piece in _pieces(message, trained) if not _shows(text, piece)), None)


def omitted_from_prompt(conversation: Conversation, prompt: str) -> str | None:
    """`tools` or `documents`, if the prompt does not show them."""
    for tool in conversation.tools or ():
        schema = tool.get("function", tool) if isinstance(tool, dict) else None
        pieces = [tool]
        if isinstance(schema, dict):
            parameters = schema.get("parameters")
            names = parameters.get("properties") if isinstance(parameters, dict) else None
            pieces = [schema.get("name"), schema.get("description"), list(names or ())]
        if not all(_shows(prompt, piece) for piece in strings_in(pieces)):
            return "tools"
    for document in conversation.documents or ():
        pieces = [value for name, value in document.items() if not is_metadata(name, value)]
        if not all(_shows(prompt, piece) for piece in strings_in(pieces)):
            return "documents"
    return None


def shape_of(conversation: Conversation) -> tuple[Any, ...]:
    """Conversations of one shape have the same `skeleton`, as far as a template goes."""
    shapes = [
        (each["role"], not each["content"], *each, len(each.get("tool_calls", ())))
        for each in conversation.messages
    ]
    return (*shapes, not conversation.tools, not conversation.documents, repr(conversation.options))


def skeleton(conversation: Conversation) -> Conversation:
    """Each text replaced by a word of its own. A short text that is left out can be elsewhere by chance."""
    words = (f"{STAND_IN}{number}x" for number in itertools.count())

    def replaced(message: Message) -> Message:
        texts = {key: next(words) for key in ("content", "reasoning_content") if message.get(key, "").strip()}
        calls = [
            each | {"function": each["function"] | {"arguments": {"a": next(words)}}}
            for each in message.get("tool_calls", ())
        ]
        return message | texts | ({"tool_calls": calls} if calls else {})

    return conversation._replace(messages=[replaced(each) for each in conversation.messages])


def _pieces(message: Message, trained: bool) -> Iterator[tuple[str, str]]:
    content = message["content"]
    if message["role"] == "assistant" and not trained:
        content = content.rpartition("</think>")[2]
    elif message["role"] == "assistant" and (thought := THOUGHT.fullmatch(content)):
        yield "content", thought[1]
        content = thought[2]
    yield "content", content
    if trained or message["role"] != "assistant":
        yield "reasoning_content", message.get("reasoning_content", "")
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        for piece in (call["function"]["name"], *arguments, *strings_in(arguments)):
            yield "tool_calls", piece
    for key, value in message.items():
        if key not in OWN_KEYS and not is_metadata(key, value):
            yield from ((key, piece) for piece in strings_in(value))


def _shows(text: str, piece: str) -> bool:
    """Templates may trim, escape and re-space a text, so its words in their order are enough."""
    if piece.strip() in text:
        return True
    return _in_order(text, piece) or _in_order(text, json.dumps(piece)[1:-1])


def _in_order(text: str, piece: str) -> bool:
    at = 0
    for word in re.findall(r"\w+", piece) or piece.split():
        if (at := text.find(word, at)) < 0:
            return False
        at += len(word)
    return True
