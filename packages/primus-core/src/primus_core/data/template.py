"""A chat template, rendered as transformers renders it, and what a few trial conversations show about it."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.sandbox

from primus_core.data.columns import REASONING
from primus_core.data.conversations import Conversation
from primus_core.data.messages import Message, said

PLAIN = (
    "{% for message in messages %}"
    "{{ message.role | capitalize + ':\\n' + message.content }}"
    "{{ (eos_token if message.role == 'assistant' else '') + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
# Text that no template writes, and that none would escape or trim.
STAND_IN = "qz7standin7zq"
IMAGE = "\ufdd0\ufdd2"  # noncharacters, which stand for an image in a message
# The same records must give the same tokens on any day.
_TODAY = datetime(2025, 1, 1)
_GIVEN = {"messages", "tools", "documents", "add_generation_prompt"}
_ASKED = said("user", f"{STAND_IN}?")
_ARGUMENTS = {"a": f"{STAND_IN}!"}
_FUNCTION = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": _ARGUMENTS}}
_CALL = [_ASKED, said("assistant", "") | {"tool_calls": [_FUNCTION]}]
_TOOL = {"name": "f", "description": f"{STAND_IN}!", "parameters": {"type": "object", "properties": {}}}


class TemplateError(Exception):
    """The template cannot be used, or refuses a conversation."""


class Template:
    def __init__(self, source: str, variables: dict[str, Any], special: Sequence[str]) -> None:
        """`variables` are `eos_token`, the user's options and so on. `special` tokens can end a turn."""
        self.source, self.variables = source, variables
        sandbox = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTags]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False} | options
        )
        sandbox.globals.update(raise_exception=_raise, strftime_now=_TODAY.strftime)
        try:
            self._tree = sandbox.parse(source)
            self._template = sandbox.from_string(self._tree)
            self._template.globals = dict(sandbox.globals)  # each rendering would flatten a ChainMap
        except jinja2.TemplateSyntaxError as error:
            raise TemplateError(f"line {error.lineno}: {error.message}") from error
        self._special = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))))
        exchange = [_ASKED, said("assistant", f"{STAND_IN}.")]
        self._as_parts = self._arguments_as_text = self._tools_nested = False
        # Templates of models that also take images may read content only as a list of parts.
        self._as_parts = self._trial(exchange).count(STAND_IN) < 2
        if f"{STAND_IN}." not in self._trial(exchange):
            self._as_parts = False
            if f"{STAND_IN}." not in self.render(Conversation(exchange, None, None, {})):
                raise TemplateError("it leaves the assistant's message out")
        # Some paste a call's arguments in, where an object would fail or show as Python prints it.
        called = self._trial(_CALL)
        self._arguments_as_text = f"{STAND_IN}!" not in called or repr(_ARGUMENTS) in called
        # Some need a tool's schema under `function`, as OpenAI's API has it.
        self._tools_nested = f"{STAND_IN}!" not in self._trial([_ASKED], [_TOOL], prompting=True)
        closing = self._trial(exchange).rpartition(f"{STAND_IN}.")[2]
        # Several special tokens may follow an answer, as may an end of text or the next prompt.
        later = self._trial([*exchange, _ASKED]).rpartition(f"{STAND_IN}.")[2]
        ends = list(self._special.finditer(closing))
        of_text = [
            end for end in ends if end[0] == variables["eos_token"] and later.startswith(closing[: end.end()])
        ]
        ends = of_text or (ends[::-1] if later.startswith(closing) else ends)
        self.end_of_turn = ends[0][0] if ends else None
        self.after_turn = closing[ends[0].end() :] if ends else ""

    @cached_property
    def options(self) -> set[str]:
        """The variables that it reads."""
        return {each.name for each in self._tree.find_all(jinja2.nodes.Name) if each.ctx == "load"} - _GIVEN

    @cached_property
    def frame(self) -> str:
        """The text around the messages of a plain conversation."""
        return self._trial([_ASKED, said("assistant", STAND_IN), _ASKED], prompting=True)

    def around_images(self, count: int, options: dict[str, Any]) -> list[str]:
        """What it writes for each of a conversation's images, which it may number."""
        text = {"type": "text", "text": STAND_IN}
        messages = [{"role": "user", "content": [text, *[{"type": "image"}, text] * count]}]
        try:
            rendered = self._template.render(self.variables | options, messages=messages)
        except (jinja2.TemplateError, TypeError, AttributeError):  # it takes only text
            return []
        return rendered.split(STAND_IN)[1:-1]

    def end_of_call(self) -> str | None:
        """The special token that ends a turn with a tool call."""
        text = self._trial(_CALL).removesuffix(self.after_turn)
        found = self._special.findall(text.rpartition(f"{STAND_IN}!")[2]) if f"{STAND_IN}!" in text else []
        return found[-1] if found and text.endswith(found[-1]) else None

    def render(self, conversation: Conversation, *, prompting: bool = False) -> str:
        try:
            return self._template.render(
                self.variables | conversation.options,
                messages=[self._adapted(each) for each in conversation.messages],
                tools=conversation.tools and [self._adapted_tool(each) for each in conversation.tools],
                documents=conversation.documents,
                add_generation_prompt=prompting,
            )
        except (
            jinja2.TemplateError,
            ArithmeticError,
            AttributeError,
            LookupError,
            RecursionError,
            TypeError,
            ValueError,
        ) as error:
            raise TemplateError(str(error)) from error

    def _adapted(self, message: Message) -> Message:
        if len(message) > 2:
            if "reasoning_content" in message:
                message = message | dict.fromkeys(REASONING, message["reasoning_content"])
            if "tool_calls" in message and self._arguments_as_text:
                message = message | {"tool_calls": [_with_text(each) for each in message["tool_calls"]]}
        return (
            message | {"content": [{"type": "text", "text": message["content"]}]}
            if self._as_parts
            else message
        )

    def _adapted_tool(self, tool: Any) -> Any:
        bare = isinstance(tool, dict) and "function" not in tool
        return {"type": "function", "function": tool} if bare and self._tools_nested else tool

    def _trial(
        self, messages: list[Message], tools: list[Any] | None = None, *, prompting: bool = False
    ) -> str:
        """Empty when the template refuses, which is an answer too."""
        try:
            return self.render(Conversation(messages, tools, None, {}), prompting=prompting)
        except TemplateError:
            return ""


def _with_text(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {
        "function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
    }


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Remembers its verdicts, which depend on an object's type alone and take a third of a rendering."""

    @cached_property
    def _verdicts(self) -> dict[tuple[type, str], bool]:
        return {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if (key := (type(obj), attr)) not in self._verdicts:
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]


class _GenerationTags(jinja2.ext.Extension):
    """Lets transformers' `{% generation %}` blocks render as their content, in a scope of their own."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))
