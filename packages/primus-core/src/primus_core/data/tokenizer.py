"""Tokenizers: bytes, or a Hugging Face `tokenizer.json`."""

import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from primus_core.errors import ConfigError
from primus_core.files import read_text, shown
from primus_core.model.hub import fetch, fetch_json

TEMPLATE_FILES = (
    ("default", "chat_template.jinja"),
    ("default", "additional_chat_templates/default.jinja"),
    ("tool_use", "additional_chat_templates/tool_use.jinja"),
)
_ENDS_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "<eos>")


class Tokenizer(Protocol):
    vocab_size: int
    eos: int
    """Follows each document."""
    bos: Sequence[int]
    """What the tokenizer itself puts before a text, if anything."""
    special: Mapping[int, str]
    """The special tokens that `encode` finds in a text."""
    fingerprint: str
    """Of the tokenizer's content, wherever it lies."""

    def encode(self, texts: list[str]) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """The texts' tokens end to end, with no special ones added, and the count for each text."""

    def backend(self) -> Any:
        """The same tokenizer as an object of the `tokenizers` library."""


class Bytes:
    """UTF-8 bytes, and 256 for the end of a text."""

    vocab_size, eos, fingerprint = 257, 256, "bytes"
    bos: Sequence[int] = ()
    special: Mapping[int, str] = MappingProxyType({})

    def encode(self, texts: list[str]) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        encoded = [text.encode() for text in texts]
        lengths = np.array([len(each) for each in encoded], np.int64)
        return np.frombuffer(b"".join(encoded), np.uint8).astype(np.int32), lengths

    def backend(self) -> Any:
        import tokenizers

        # Byte-level BPE with no merges, because transformers rebuilds some models' tokenizers as that kind.
        # Its alphabet has the printable bytes as themselves, and the others in order from U+0100.
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        others = iter(each for each in alphabet if ord(each) > 255)
        vocabulary = {chr(byte) if chr(byte) in alphabet else next(others): byte for byte in range(256)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        tokenizer.add_special_tokens(["<|endoftext|>"])
        return tokenizer


class Pretrained:
    def __init__(self, source: str, *, documents: bool) -> None:
        import tokenizers

        text = Path(str(fetch(source, "tokenizer.json"))).read_bytes()
        try:
            self._tokenizer = tokenizers.Tokenizer.from_buffer(text)
        except ValueError as error:
            raise ConfigError(f"the tokenizer.json of {shown(source)} cannot be read: {error}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        named = named_tokens(source)
        more = self._add_tokens(source, named)
        self.vocab_size: int = max(self._tokenizer.get_vocab().values()) + 1
        eos = self._tokenizer.token_to_id(named["eos_token"]) if "eos_token" in named else None
        self.eos: int = _eos_id(source) if eos is None else eos
        probe = self._tokenizer.encode("a")
        self.bos: Sequence[int] = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]
        # It has nothing left to add, and some trim the spaces off each token's offsets.
        self._tokenizer.post_processor = tokenizers.processors.Sequence([])
        self.fingerprint = f"{hashlib.sha256(text + more.encode()).hexdigest()}/{self.eos}"
        added = self._tokenizer.get_added_tokens_decoder()
        self.special: Mapping[int, str] = {
            number: token.content for number, token in added.items() if token.special or number == self.eos
        }
        # A chat model names the end of a turn as its `eos_token`, and was pretrained with another.
        ends = [number for number, token in self.special.items() if token in _ENDS_OF_TEXT]
        if documents and ends and self.eos not in ends and read_templates(source):
            self.eos = min(ends)

    def encode(self, texts: list[str]) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        encoded = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        lengths = np.array([len(each) for each in encoded], np.int64)
        ids = itertools.chain.from_iterable(each.ids for each in encoded)
        return np.fromiter(ids, np.int32, lengths.sum()), lengths

    def backend(self) -> Any:
        return self._tokenizer

    def _add_tokens(self, source: str, named: dict[str, str]) -> str:
        """As transformers does, add those that only `tokenizer_config.json` has. Returns their text."""
        from tokenizers import AddedToken

        config = fetch_json(source, "tokenizer_config.json", required=False)
        listed = config.get("added_tokens_decoder") or {}
        more = config.get("extra_special_tokens") or config.get("additional_special_tokens") or ()
        special = [
            *named.values(),
            *(each for each in more if isinstance(more, list) and isinstance(each, str)),
        ]
        tokens = [AddedToken(**listed[number]) for number in sorted(listed, key=int)]
        tokens += [AddedToken(text, special=True) for text in special]
        known = {token.content for token in self._tokenizer.get_added_tokens_decoder().values()}
        new = {token.content: token for token in reversed(tokens) if token.content not in known}
        self._tokenizer.add_tokens([new[token.content] for token in tokens if token.content in new])
        return "".join(new)


def named_tokens(source: str) -> dict[str, str]:
    """`eos_token` and the others that a chat template may name, in the order in which transformers adds them."""
    config: dict[str, Any] = dict.fromkeys(f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad"))
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        config |= {name: value for name, value in fetch_json(source, file, required=False).items() if value}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        config |= extra
    texts = {
        name: value.get("content") if isinstance(value, dict) else value for name, value in config.items()
    }
    return {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}


def _eos_id(source: str) -> int:
    named = fetch_json(source, "config.json", required=False).get("eos_token_id")
    if named is None or named == []:
        raise ConfigError(f"{shown(source)} names no eos_token in its tokenizer_config.json")
    return int(named[0] if isinstance(named, list) else named)


def load_tokenizer(name: str, *, documents: bool = False) -> Tokenizer:
    """For `documents`, `eos` is the end of a text even where the tokenizer names the end of a turn."""
    return Bytes() if name == "bytes" else Pretrained(name, documents=documents)


def read_templates(source: str) -> dict[str, str]:
    """A tokenizer's chat templates by name. As in transformers, files take the place of its settings."""
    files = [(name, fetch(source, file, required=False)) for name, file in TEMPLATE_FILES]
    if found := {name: read_text(path) for name, path in files if path}:
        return found
    named = fetch_json(source, "tokenizer_config.json", required=False).get("chat_template") or {}
    if isinstance(named, list):
        return {each["name"]: each["template"] for each in named}
    return {"default": named} if isinstance(named, str) else named


def write_byte_tokenizer(folder: Path) -> None:
    """`Bytes` in the files that transformers reads."""
    (folder / "tokenizer.json").write_text(Bytes().backend().to_str())
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")
