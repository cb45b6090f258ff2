"""From a fine-tuning record to its tokens, each marked as trained or not."""

import hashlib
import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from primus_core.config.data import Data
from primus_core.data.batch import Sample
from primus_core.data.conversations import FORMS, listed, read_conversation
from primus_core.data.records import Record, text_in
from primus_core.data.template import PLAIN, Rendered, Template, TemplateError
from primus_core.data.tokenizer import Tokenizer
from primus_core.errors import ConfigError
from primus_core.files import decode_stream, shown
from primus_core.model.hub import fetch, fetch_json

ALL_FORMS = (*FORMS, ("input_ids", "labels"))
_IGNORED = -100


class Chat:
    """A tokenizer together with its chat template."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer.backend()
        names = {"eos_token": self.tokenizer.id_to_token(tokenizer.eos)}
        if tokenizer.bos:
            names["bos_token"] = self.tokenizer.id_to_token(tokenizer.bos[0])
        own, named = (None, {}) if source == "bytes" else _read_template(source)
        self.is_plain = own is None
        added = self.tokenizer.get_added_tokens_decoder().values()
        try:
            self.template = Template(
                own or "{{ bos_token }}" * bool(tokenizer.bos) + PLAIN,
                names | named,
                [names["eos_token"], *(token.content for token in added if token.special)],
            )
        except TemplateError as error:
            raise ConfigError(f"the chat template of {shown(source)} cannot be used: {error}") from error
        end = self.template.end_of_turn
        self.stop_ids: list[int] = [self.tokenizer.token_to_id(end) if end else tokenizer.eos]
        """The tokens that end a turn."""
        described = [tokenizer.fingerprint, self.template.source, self.template.names]
        self.fingerprint = hashlib.sha256(json.dumps(described).encode()).hexdigest()

    def render(self, record: Record) -> list[Rendered]:
        try:
            rendered = list(self.template.render(read_conversation(record)))
        except TemplateError as error:
            raise record.error(f"the chat template refuses this conversation: {error}") from error
        for each in rendered:
            text_in(record, "the conversation", each.text)
        return rendered

    def encode(self, rendered: list[Rendered]) -> list[Sample]:
        """Each text is tokenized whole, as at inference. A token is trained when it reaches into a turn."""
        encodings = self.tokenizer.encode_batch([each.text for each in rendered], add_special_tokens=False)
        samples = []
        for encoding, (_, spans) in zip(encodings, rendered, strict=True):
            starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
            trained = np.zeros(len(starts), np.bool_)
            for start, end in spans:
                trained |= (ends > start) & (starts < end)
            samples.append(Sample(np.array(encoding.ids, np.int64), trained))
        return samples


def load_chat(data: Data, tokenizer: Tokenizer) -> Chat:
    return Chat(data.tokenizer, tokenizer)


def pretokenized(record: Record, vocab_size: int, *, three_axes: bool) -> Sample:
    """`input_ids` with transformers' unshifted `labels`, and perhaps `position_ids`."""
    if "labels" not in record.fields:
        raise record.error(
            f"'input_ids' needs 'labels' beside it: the same ids, or {_IGNORED} where not trained"
        )
    tokens, labels = _integers(record, "input_ids"), _integers(record, "labels")
    if tokens.ndim != 1 or labels.shape != tokens.shape:
        raise record.error("'input_ids' and 'labels' should be flat lists of one length")
    if (bad := tokens[(tokens < 0) | (tokens >= vocab_size)]).size:
        raise record.error(f"'input_ids' holds {bad[0]}, and model.vocab_size is {vocab_size}")
    if ((labels != tokens) & (labels != _IGNORED)).any():
        raise record.error(f"each label should be its own token's id or {_IGNORED}. Do not shift them.")
    if record.fields.get("position_ids") is None:
        return Sample(tokens, labels != _IGNORED)
    positions = _integers(record, "position_ids")
    if np.array_equal(positions, np.arange(len(tokens))):
        return Sample(tokens, labels != _IGNORED)
    if not three_axes:
        raise record.error(
            "'position_ids' can differ from 0, 1, 2... only for a model with model.rope_sections"
        )
    if positions.shape != (3, len(tokens)) or ((positions < 0) | (positions >= 2**31)).any():
        raise record.error(f"'position_ids' should be three lists of {len(tokens)} positions, none below 0")
    return Sample(tokens, labels != _IGNORED, positions)


def _integers(record: Record, field: str) -> NDArray[np.int64]:
    try:
        values = np.array(listed(record, field))
    except ValueError:
        raise record.error(f"{field!r} holds lists of different lengths") from None
    if values.size and values.dtype.kind != "i":
        raise record.error(f"{field!r} should hold whole numbers")
    return values.astype(np.int64)


def _read_template(source: str) -> tuple[str | None, dict[str, str]]:
    """The template, if there is one, and the special tokens that it may name."""
    config: dict[str, Any] = fetch_json(source, "special_tokens_map.json", required=False)
    config |= fetch_json(source, "tokenizer_config.json", required=False)
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in config.items()
        if name.endswith("_token")
    }
    template = config.get("chat_template")
    if path := fetch(source, "chat_template.jinja", required=False):
        with path.open("rb") as raw:
            template = decode_stream(raw).read()
    elif isinstance(template, list):
        template = next((each["template"] for each in template if each["name"] == "default"), None)
        if template is None:
            raise ConfigError(f"{shown(source)} has several chat templates, and none is named `default`")
    return template or None, {name: token for name, token in tokens.items() if isinstance(token, str)}
