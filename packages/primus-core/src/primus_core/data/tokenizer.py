"""Tokenizers: bytes, or a Hugging Face `tokenizer.json`."""

import hashlib
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from primus_core.errors import ConfigError
from primus_core.files import shown
from primus_core.model.hub import fetch, fetch_json


class Tokenizer(Protocol):
    vocab_size: int
    eos: int
    """Follows each document."""
    bos: Sequence[int]
    """What the tokenizer itself puts before a text, if anything."""
    fingerprint: str

    def encode(self, texts: list[str]) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """The texts' tokens end to end, with no special ones added, and the count for each text."""

    def backend(self) -> Any:
        """The same tokenizer as an object of the `tokenizers` library."""


class Bytes:
    """UTF-8 bytes, and 256 for the end of a text."""

    vocab_size, eos, fingerprint = 257, 256, "bytes"
    bos: Sequence[int] = ()

    def encode(self, texts: list[str]) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        encoded = [text.encode() for text in texts]
        lengths = np.array([len(each) for each in encoded], np.int64)
        return np.frombuffer(b"".join(encoded), np.uint8).astype(np.int32), lengths

    def backend(self) -> Any:
        import tokenizers

        # With no merges, every character falls back to its bytes.
        vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
        tokenizer.decoder = tokenizers.decoders.Sequence(
            [tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()]
        )
        tokenizer.add_special_tokens(["<|endoftext|>"])
        return tokenizer


class Pretrained:
    def __init__(self, source: str) -> None:
        import tokenizers

        text = Path(str(fetch(source, "tokenizer.json"))).read_bytes()
        try:
            self._tokenizer = tokenizers.Tokenizer.from_buffer(text)
        except ValueError as error:
            raise ConfigError(f"the tokenizer.json of {shown(source)} cannot be read: {error}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.vocab_size: int = max(self._tokenizer.get_vocab().values()) + 1
        self.eos = self._find_eos(source)
        probe = self._tokenizer.encode("a")
        self.bos: Sequence[int] = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]
        # It has nothing left to add, and some trim the spaces off each token's offsets.
        self._tokenizer.post_processor = tokenizers.processors.Sequence([])
        self.fingerprint = f"{hashlib.sha256(text).hexdigest()}/{self.eos}"

    def encode(self, texts: list[str]) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        encoded = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        lengths = np.array([len(each) for each in encoded], np.int64)
        ids = itertools.chain.from_iterable(each.ids for each in encoded)
        return np.fromiter(ids, np.int32, lengths.sum()), lengths

    def backend(self) -> Any:
        return self._tokenizer

    def _find_eos(self, source: str) -> int:
        for file in ("tokenizer_config.json", "special_tokens_map.json"):
            token = fetch_json(source, file, required=False).get("eos_token")
            token = token.get("content") if isinstance(token, dict) else token
            if token and (found := self._tokenizer.token_to_id(token)) is not None:
                return int(found)
        named = fetch_json(source, "config.json", required=False).get("eos_token_id")
        if named is None or named == []:
            raise ConfigError(f"{shown(source)} names no eos_token in its tokenizer_config.json")
        return int(named[0] if isinstance(named, list) else named)


def load_tokenizer(name: str) -> Tokenizer:
    return Bytes() if name == "bytes" else Pretrained(name)


def write_byte_tokenizer(folder: Path) -> None:
    """`Bytes` in the files that transformers reads."""
    (folder / "tokenizer.json").write_text(Bytes().backend().to_str())
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")
