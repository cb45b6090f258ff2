"""A chat template, and where in its text the assistant speaks.

A turn is what the template adds to the prompt that the model would get at inference. So no template needs
`{% generation %}` tags, and no token is told apart by its value.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from primus_core.data.conversations import Conversation, Message

PLAIN = (
    "{% for message in messages %}"
    "{{ message.role | capitalize + ':\\n' + message.content }}"
    "{{ (eos_token if message.role == 'assistant' else '') + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
# The same records must give the same tokens on any day.
_TODAY = datetime(2025, 1, 1)
_STAND_IN = "\U000f0a11"  # a private-use character, which no template writes


class TemplateError(Exception):
    """The template cannot be used, or refuses a conversation."""


class Rendered(NamedTuple):
    text: str
    spans: list[tuple[int, int]]
    """The characters to train on."""


class Template:
    def __init__(self, source: str, names: dict[str, str], special: Sequence[str]) -> None:
        """`names` are the variables such as `eos_token`, and `special` the tokens that can end a turn."""
        self.source, self.names = source, names
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTags]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False} | options
        )
        sandbox.globals.update(raise_exception=_raise, strftime_now=_TODAY.strftime)
        try:
            self._template = sandbox.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise TemplateError(f"line {error.lineno}: {error.message}") from error
        probe = self._render([{"role": "user", "content": "a"}, {"role": "assistant", "content": _STAND_IN}])
        if _STAND_IN not in probe:
            raise TemplateError("it leaves the assistant's message out")
        closing = probe.rpartition(_STAND_IN)[2]
        found = re.search("|".join(map(re.escape, sorted(special, key=len, reverse=True))), closing)
        self.end_of_turn = found[0] if found else None
        self._after_turn = closing[found.end() :] if found else ""

    def render(self, conversation: Conversation) -> Iterator[Rendered]:
        """One text, unless the template rewrites earlier turns. Each is then trained in the form it was said."""
        done = Rendered("", [])
        for index in conversation.answers():
            text, start = self._turn(
                conversation.messages[:index], conversation.messages[index], conversation.tools
            )
            if not text.startswith(done.text):
                yield self._ended(done)
                done = Rendered("", [])
            done = Rendered(text, [*done.spans, (start, len(text))])
        if done.spans:
            yield self._ended(done)

    def _turn(self, before: list[Message], answer: Message, tools: list[Any] | None) -> tuple[str, int]:
        """The text up to the end of a turn, and where that turn starts."""
        text = self._render([*before, answer], tools).removesuffix(self._after_turn)
        prompt = (
            self._render(before, tools, prompting=True) if "add_generation_prompt" in self.source else None
        )
        if prompt is None or not text.startswith(prompt):
            # The turn then starts where another answer would first change the text.
            other = self._render([*before, {"role": "assistant", "content": _STAND_IN}], tools)
            prompt = os.path.commonprefix([text, other])  # noqa: RUF071  (these are not paths)
        if not text[len(prompt) :].strip().removesuffix(self.end_of_turn or ""):
            raise TemplateError(f"it leaves message {len(before) + 1} out")
        return text, len(prompt)

    def _ended(self, rendered: Rendered) -> Rendered:
        """Without some token to end on, a model would never learn to stop."""
        if self.end_of_turn:
            return rendered
        text = rendered.text + self.names["eos_token"]
        return Rendered(text, [*rendered.spans, (len(rendered.text), len(text))])

    def _render(
        self, messages: list[Message], tools: list[Any] | None = None, *, prompting: bool = False
    ) -> str:
        try:
            return self._template.render(
                self.names, messages=messages, tools=tools, documents=None, add_generation_prompt=prompting
            )
        except (
            jinja2.TemplateError,
            ArithmeticError,
            LookupError,
            RecursionError,
            TypeError,
            ValueError,
        ) as error:
            raise TemplateError(str(error)) from error


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTags(jinja2.ext.Extension):
    """Lets transformers' `{% generation %}` blocks render as their content."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
