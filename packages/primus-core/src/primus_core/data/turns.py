"""A conversation as texts to train on.

Each answer follows exactly the prompt that the model would get at inference, and is what the template adds to
that prompt. So no template needs `{% generation %}` tags, and no token is told apart by its value.
"""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from primus_core.data.conversations import Conversation
from primus_core.data.messages import THOUGHT, Message
from primus_core.data.omissions import omitted_from_message, omitted_from_prompt
from primus_core.data.template import STAND_IN, Template, TemplateError

OPEN, CLOSE = "<think>", "</think>"
# A tag, a word or a character: two texts never part ways inside one.
_UNIT = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)
_END_OF_CONTEXT = f" {STAND_IN}end."


class Rendered(NamedTuple):
    text: str
    spans: list[tuple[int, int]]
    """The characters to train on."""
    escaped: bool = False
    """Whether the text has marks around special tokens that a message spelled."""


class Omitted(TemplateError):
    """The template leaves out a key of a message, or a field of the record."""

    def __init__(self, key: str, number: int | None = None, *, switched_off: bool = False) -> None:
        self.key, self.number, self.switched_off = key, number, switched_off


def render_turns(template: Template, conversation: Conversation) -> list[Rendered]:
    """One text, unless the template rewrites earlier turns. Each is then trained in the form it was said."""
    texts: list[Rendered] = []
    messages, checked = conversation.messages, 0
    for index in conversation.answers():
        turn = _Turn(template, conversation, index)
        if not checked and (field := omitted_from_prompt(conversation, turn.prompt)):
            raise Omitted(field)
        for number in range(checked, index):
            if key := omitted_from_message(messages[number], turn.prompt, trained=False):
                raise Omitted(key, number + 1)
        checked = index + 1
        text = turn.prompt + turn.completion()
        earlier = texts.pop().spans if texts and turn.prompt.startswith(texts[-1].text) else []
        texts.append(Rendered(text, [*earlier, (len(turn.prompt), len(text))]))
    if template.end_of_turn:
        return texts
    # Without some token to end on, a model would never learn to stop.
    end = template.variables["eos_token"]
    return [Rendered(text + end, [*spans[:-1], (spans[-1][0], len(text + end))]) for text, spans, _ in texts]


class _Turn:
    def __init__(self, template: Template, conversation: Conversation, index: int) -> None:
        self._template, self._conversation, self._number = template, conversation, index + 1
        self._before, self._answer = conversation.messages[:index], conversation.messages[index]
        self.prompt = self._render(self._before, prompting=True)
        ending = self.prompt[-32:].rstrip()
        self._opened, self._closed = ending.endswith(OPEN), ending.endswith(CLOSE)
        if self._opened and CLOSE in (content := self._answer["content"]) and not THOUGHT.fullmatch(content):
            self._answer = self._answer | {"content": OPEN + content}  # as a model says it after this prompt
        self._inline = THOUGHT.fullmatch(self._answer["content"])
        self._reasoning = self._answer.get("reasoning_content") or (self._inline and self._inline[1].strip())

    def completion(self) -> str:
        """What the model should say after the prompt."""
        key = "reasoning_content" if "reasoning_content" in self._answer else "content"
        if self._reasoning and self._closed:
            raise Omitted(key, self._number, switched_off=True)
        omitted, fallback, unmatched = None, None, False
        for answer in self._spellings():
            extra, text = self._added(answer)
            if answer.get("reasoning_content") == STAND_IN:
                text = text.replace(STAND_IN, "")
            text = self._with_one_thought(text)
            if omitted := omitted_from_message(self._answer, text, trained=True):
                continue
            if self._inline and self._opened + text.count(OPEN) > self._answer["content"].count(OPEN):
                continue  # the template wrote an empty thought of its own before the answer's
            if not extra.strip():
                return text
            unmatched = True
            # With no reasoning to fit in, the answer can follow whatever the prompt adds.
            fallback = fallback or (None if self._reasoning else text)
        if fallback:
            return fallback
        if not unmatched or self._opened:
            text = self._verbatim()
            if not (omitted := omitted_from_message(self._answer, text, trained=True)):
                return text
            raise Omitted(omitted, self._number)
        raise Omitted(key, self._number, switched_off=True)

    def _spellings(self) -> Iterator[Message]:
        """The answer as it stands, then with its reasoning in the field that templates read."""
        answer = self._answer
        if not (self._inline and self._closed):
            yield answer
        if self._inline and "reasoning_content" not in answer:
            answer = answer | {"content": self._inline[2].lstrip()}
            yield answer | {"reasoning_content": self._reasoning} if self._reasoning else answer
        # This shows how the template ends an empty thought.
        if not self._reasoning and not self._closed:
            yield answer | {"reasoning_content": STAND_IN}

    def _verbatim(self) -> str:
        """For templates that cut the reasoning out of every answer, the one to be trained too."""
        answer = dict(self._answer)
        content: str = answer["content"]
        reasoning = answer.pop("reasoning_content", None)
        if reasoning and (self._opened or CLOSE in self._template.source):
            content = f"{OPEN}\n{reasoning.strip()}\n{CLOSE}\n\n{content}"
        if CLOSE not in content:
            return self._added(answer)[1]
        before, found, after = self._added(answer | {"content": STAND_IN})[1].partition(STAND_IN)
        if not self._reasoning:
            return self._with_one_thought(before) + content * bool(found) + after
        return self._with_one_thought(before * (CLOSE not in before) + content * bool(found) + after)

    def _with_one_thought(self, text: str) -> str:
        """A thought that the prompt opens is not opened again, and is closed before the answer."""
        if not self._opened:
            return text
        if text.lstrip().startswith(OPEN):
            text = text.lstrip().removeprefix(OPEN)
            text = text.removeprefix("\n") if self.prompt.endswith("\n") else text
        return text if CLOSE in text else f"\n{CLOSE}\n\n{text}"

    def _added(self, answer: Message) -> tuple[str, str]:
        """What the prompt has that the template does not write before this answer, and the answer's text."""
        text = self._render([*self._before, answer])
        if text.startswith(self.prompt):
            return "", text[len(self.prompt) :]
        # Earlier messages may differ too, so the two are compared from the end of the last one.
        before = [
            each | {"content": each["content"] + _END_OF_CONTEXT}
            if each["content"] or each is self._before[-1]
            else each
            for each in self._before
        ]
        tails = self._render(before, prompting=True), self._render([*before, answer])
        if not all(_END_OF_CONTEXT in each for each in tails):
            raise Omitted("content", self._number - 1)
        opening, text = (each.rpartition(_END_OF_CONTEXT)[2] for each in tails)
        pairs = zip(_UNIT.finditer(opening), _UNIT.finditer(text), strict=False)
        shared = sum(
            len(unit[0]) for unit, _ in itertools.takewhile(lambda pair: pair[0][0] == pair[1][0], pairs)
        )
        extra, text = opening[shared:], text[shared:]
        # They may part ways before the turn's header, and meet again.
        for unit in _UNIT.finditer(extra):
            if (rest := extra[unit.start() :]).strip():
                header, found, after = text.partition(rest)
                if found and header in self._template.frame:
                    return "", after
        return extra.replace(self._template.end_of_turn or "", ""), text

    def _render(self, messages: list[Message], *, prompting: bool = False) -> str:
        _, tools, documents, options = self._conversation
        text = self._template.render(Conversation(messages, tools, documents, options), prompting=prompting)
        return text if prompting else text.removesuffix(self._template.after_turn)
