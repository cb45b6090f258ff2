"""One message, from the ways in which files spell it to the way in which chat templates read it."""

import json
import re
from typing import Any

from primus_core.data.columns import FLAGS, ONLY_IMAGES, REASONING, Columns, allows_training
from primus_core.data.records import Record, json_in, text_in

# `role` and `content`, perhaps `reasoning_content`, `tool_calls` and `weight: 0`, and any keys of the file's own.
type Message = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    "human": "user",
    **dict.fromkeys(("gpt", "bot", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
THOUGHT = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)


def said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def read_message(record: Record, number: int, given: Any, columns: Columns) -> Message:
    fields = (
        {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    )
    for name in columns.left_out & fields.keys():
        columns.metadata.add(name)
        del fields[name]
    speaker = str(fields.pop("role", None) or fields.pop("from", "")).lower()
    content = fields.pop("content") if "content" in fields else fields.pop("value", None)
    if not speaker or (content is None and not fields.keys() & {"tool_calls", "function_call", *REASONING}):
        raise record.error(f"message {number} needs `role` and `content`, or `from` and `value`")
    if (role := _ROLES.get(speaker)) is None:
        raise record.error(f"message {number} has the role {speaker!r}. Expected one of {', '.join(_ROLES)}.")
    if not fields and isinstance(content, str) and not speaker.endswith("_call"):
        return said(role, content)

    owner = f"message {number}"
    if speaker.endswith("_call"):  # LLaMA-Factory's, in which a thought may come before the JSON
        thought = THOUGHT.fullmatch(content) if isinstance(content, str) else None
        content = [{"type": "tool_call", "value": thought[2] if thought else content}]
        content += [{"type": "reasoning", "value": thought[1].strip()}] if thought else []
    text, thoughts, calls = _parts(record, owner, role, content)
    thoughts += dict.fromkeys(text_in(record, name, fields.pop(name)) for name in REASONING if name in fields)
    calls += [fields.pop(name) for name in ("tool_calls", "function_call") if fields.get(name)]
    flags = [name for name in FLAGS if name in fields] + ["label"] * isinstance(fields.get("label"), bool)
    allowed = [allows_training(record, name, fields.pop(name), owner) for name in flags]
    message = {name: value for name, value in fields.items() if value not in ("", [], {})} | said(role, text)
    if reasoning := "\n\n".join(filter(str.strip, thoughts)):
        message["reasoning_content"] = reasoning
    if found := [call for each in calls for call in _calls(record, owner, each)]:
        message["tool_calls"] = found
    return message if all(allowed) or role != "assistant" else message | {"weight": 0}


def _parts(record: Record, owner: str, role: str, content: Any) -> tuple[str, list[str], list[Any]]:
    """The text, the reasoning and the calls in a message's content."""
    if role in ("tool", "ipython") and isinstance(content, dict | list):
        parts = isinstance(content, list) and content and all(map(_is_text_part, content))
        content = content if parts else json.dumps(content, ensure_ascii=False, default=str)
    if not isinstance(content, list):
        return text_in(record, "content", content), [], []
    texts, thoughts, calls = list[str](), list[str](), []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        values = (
            [part[key] for key in ("text", "value", "content", kind) if part.get(key) is not None]
            if kind
            else []
        )
        if kind not in ("text", "tool_call", *REASONING):
            raise record.error(
                f"{owner} has a part that is not text ({kind or repr(part)[:40]}), and {ONLY_IMAGES}. "
                "Remove such records."
            )
        if not values:
            raise record.error(f"a part of {owner} has no `text` or `value`")
        if kind == "tool_call":
            calls.append(values[0])
        else:
            (texts if kind == "text" else thoughts).append(text_in(record, "text", values[0]))
    return "".join(texts), thoughts, calls


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text"


def _calls(record: Record, owner: str, given: Any) -> list[dict[str, Any]]:
    """As servers hand them to a template: OpenAI's nesting, with the arguments as an object."""
    given, calls = json_in(record, f"the tool call of {owner}", given), []
    for each in given if isinstance(given, list) else [given]:
        call = (
            {key: value for key, value in each.items() if value is not None} if isinstance(each, dict) else {}
        )
        function = call.pop("function", None) or {
            name: call.pop(name) for name in list(call) if name not in ("id", "type")
        }
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise record.error(f"a tool call of {owner} has no name")
        what = f"the arguments of {function['name']} in {owner}"
        arguments = json_in(record, what, function.get("arguments") or function.get("parameters") or {})
        if not isinstance(arguments, dict):
            raise record.error(f"{what} should be an object, and are {repr(arguments)[:40]}")
        rest = {name: value for name, value in function.items() if name != "parameters"}
        calls.append(
            call | {"type": call.get("type", "function"), "function": rest | {"arguments": arguments}}
        )
    return calls
