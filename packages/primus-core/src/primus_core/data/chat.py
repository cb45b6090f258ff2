"""A tokenizer together with its chat templates: from a conversation to samples."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from primus_core.config.data import Data
from primus_core.data.columns import REASONING, Columns, strings_in
from primus_core.data.conversations import Conversation
from primus_core.data.encoding import Encoder
from primus_core.data.omissions import OWN_KEYS, shape_of, skeleton
from primus_core.data.records import Record, text_in
from primus_core.data.template import IMAGE, PLAIN, Template, TemplateError
from primus_core.data.tokenizer import Tokenizer, named_tokens, read_templates
from primus_core.data.turns import CLOSE, OPEN, Omitted, Rendered, render_turns
from primus_core.errors import ConfigError, suggest
from primus_core.files import read_text, shown

_SHAPES = 4096  # remembered as checked


class Chat:
    def __init__(
        self,
        source: str,
        tokenizer: Tokenizer,
        file: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        """`file` takes the place of the templates that the tokenizer in `source` has."""
        self.tokenizer = tokenizer.backend()
        own = (
            {"default": read_text(Path(file))}
            if file
            else {}
            if source == "bytes"
            else read_templates(source)
        )
        self.is_plain = not own
        self.name = (
            f"the chat template {'in' if file else 'of'} {shown(file or source)}"
            if own
            else "the plain chat template, for a tokenizer that has none,"
        )
        if own and "default" not in own:
            raise ConfigError(
                f"{shown(source)} has several chat templates, and none is named `default`. "
                "Save one as a file, and name it in data.chat_template."
            )
        own = own or {"default": "{{ bos_token }}" * bool(tokenizer.bos) + PLAIN}
        variables: dict[str, Any] = {"eos_token": self.tokenizer.id_to_token(tokenizer.eos)}
        if tokenizer.bos:
            variables["bos_token"] = self.tokenizer.id_to_token(tokenizer.bos[0])
        variables |= {} if source == "bytes" else named_tokens(source)
        added = self.tokenizer.get_added_tokens_decoder().values()
        special = {variables["eos_token"], *(token.content for token in added if token.special)}
        variables |= options or {}
        try:
            self.template = Template(own["default"], variables, list(special))
            self._for_tools = (
                Template(own["tool_use"], variables, list(special)) if "tool_use" in own else None
            )
        except TemplateError as error:
            raise ConfigError(f"{self.name} cannot be used: {error}") from error
        if problem := self._unread(options or {}):
            raise ConfigError(f"data.template_options: {problem}")
        # Some tokenizers do not call the tokens that open a turn special.
        frame = self.template.frame
        framing = {token.content for token in added if token.content.strip() and token.content in frame}
        self._encoder = Encoder(self.tokenizer, special | (framing - {OPEN, CLOSE}))
        self.encode = self._encoder.encode
        self._checked: set[Any] = set()
        ends = [
            self.template.end_of_turn or variables["eos_token"],
            (self._for_tools or self.template).end_of_call(),
        ]
        self.stop_ids: list[int] = [self.tokenizer.token_to_id(end) for end in dict.fromkeys(ends) if end]
        """The tokens that end a turn: an answer first, then a tool call if that differs."""
        described = [tokenizer.fingerprint, own, variables]
        self.fingerprint = hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()

    def render(
        self, record: Record, conversation: Conversation, columns: Columns, image_token: int | None = None
    ) -> list[Rendered]:
        """Refuses a conversation of which any part would be neither trained nor context.

        `image_token` is given for one with images.
        """
        if conversation.options and (problem := self._unread(conversation.options)):
            leave_out = [name for name in ("chat_template_kwargs", *conversation.options) if record.has(name)]
            raise record.error(f"{problem} Or {columns.how_to_leave_out(leave_out)}.")
        conversation, escaped = self._escaped(record, conversation)
        template = self._for_tools if conversation.tools and self._for_tools else self.template
        if image_token is not None:
            conversation = self._with_images(record, conversation, template, image_token)
        try:
            rendered = render_turns(template, conversation)
            if (shape := shape_of(conversation)) not in self._checked:
                render_turns(template, skeleton(conversation))
                self._checked = {shape} if len(self._checked) == _SHAPES else self._checked
                self._checked.add(shape)
                keys = {key for each in conversation.messages for key in each} - OWN_KEYS
                columns.metadata.update(f"{key} (of messages)" for key in keys if key not in template.source)
        except Omitted as omitted:
            raise record.error(self._explain(omitted, record, conversation, columns)) from omitted
        except TemplateError as error:
            raise record.error(
                f"the chat template refuses this conversation: {str(error).rstrip('.')}. "
                "Change the record, or name another template in data.chat_template."
            ) from error
        return [each._replace(escaped=True) for each in rendered] if escaped else rendered

    def _with_images(
        self, record: Record, conversation: Conversation, template: Template, image_token: int
    ) -> Conversation:
        count = sum(each["content"].count(IMAGE) for each in conversation.messages)
        texts, token = (
            template.around_images(count, conversation.options),
            self.tokenizer.id_to_token(image_token),
        )
        if not (token and self._encoder.reserved.fullmatch(token)):
            raise record.error(
                f"this record has an image, and the model's image token ({image_token}) is no special token of "
                "data.tokenizer. Use the model's own tokenizer."
            )
        if [text.count(token) for text in texts] != [1] * count:
            raise record.error(
                f"{self.name} writes no {token} for an image. Name a template that does in data.chat_template."
            )
        written = iter(texts)
        messages = [
            each | {"content": re.sub(IMAGE, lambda _: next(written), each["content"])}
            for each in conversation.messages
        ]
        return conversation._replace(messages=messages)

    def _unread(self, options: dict[str, Any]) -> str | None:
        known = self.template.options | (self._for_tools.options if self._for_tools else set())
        if unread := sorted(options.keys() - known):
            return (
                f"{self.name} has no variable {unread[0]!r}.{suggest(unread[0], known)} "
                "Remove the option, or name a template that reads it in data.chat_template."
            )
        return None

    def _escaped(self, record: Record, conversation: Conversation) -> tuple[Conversation, bool]:
        """A message that spells a special token must not be able to end or forge a turn."""
        messages, tools, documents, options = conversation
        if tools or documents or options or any(len(each) > 2 for each in messages):
            text = "\n".join(strings_in([messages, tools, documents, options], keys=True))
        else:
            text = "\n".join(each["content"] for each in messages)
        if not self._encoder.reserved.search(text_in(record, "the conversation", text)):
            return conversation, False
        escape = self._encoder.escape
        safe = [escape(each, (OPEN, CLOSE) if each["role"] == "assistant" else ()) for each in messages]
        escaped = Conversation(safe, escape(tools), escape(documents), escape(options))
        return escaped, escaped != conversation

    def _explain(self, omitted: Omitted, record: Record, conversation: Conversation, columns: Columns) -> str:
        key, what = omitted.key, repr(omitted.key)
        if key == "reasoning_content":  # by the name that the file has for it
            spelled = repr(record.fields)
            key = next((name for name in REASONING if f"{name}':" in spelled or f'{name}":' in spelled), key)
        if omitted.number:
            role = conversation.messages[omitted.number - 1]["role"]
            what = f"{key!r} of message {omitted.number} ({role})"
        if omitted.switched_off:
            return (
                f"{what} has reasoning, and {self.name} gives a prompt that rules reasoning out. Switch it on in "
                "data.template_options or the record's chat_template_kwargs, such as {enable_thinking: true}, "
                "or name another template in data.chat_template."
            )
        other = f", or {columns.how_to_leave_out([key])}" if key not in ("content", "tool_calls") else ""
        return f"{self.name} leaves out {what}. Name a template that writes it in data.chat_template{other}."


def load_chat(data: Data, tokenizer: Tokenizer) -> Chat:
    return Chat(data.tokenizer, tokenizer, data.chat_template, data.template_options)
