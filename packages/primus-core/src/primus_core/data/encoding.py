"""From a rendered conversation to its tokens, each marked as trained or not."""

import functools
import re
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from primus_core.data.batch import Sample
from primus_core.data.turns import Rendered

# Text that stays text stands between two surrogates, which no record may hold. A template may escape them, as
# JSON does, or part them.
_START, _END = r"(?:\ud800|\\ud800)", r"(?:\ud801|\\ud801)"
_MARK = re.compile(f"{_START}([^\ud800\ud801]*?){_END}|{_START}|{_END}")
_NEAR = 64  # characters: text that is further away does not change a token


class Encoder:
    def __init__(self, tokenizer: Any, reserved: Collection[str]) -> None:
        """`reserved` are the tokens that only the template may write."""
        self._tokenizer = tokenizer
        self.reserved = re.compile("|".join(map(re.escape, sorted(reserved, key=len, reverse=True))))
        # What to put before a text and take off again. Nothing merges with a private-use character.
        adds_space = tokenizer.encode("a", add_special_tokens=False).tokens != ["a"]
        self._leads = ["\n", *["\U000f0a11"] * adds_space]
        self._short = functools.lru_cache(1024)(self._plain)

    def escape(self, value: Any, keep: Collection[str] = ()) -> Any:
        """With marks around each reserved token, at any depth."""
        if isinstance(value, dict):
            return {self.escape(name): self.escape(item, keep) for name, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item, keep) for item in value]

        def mark(found: re.Match[str]) -> str:
            return found[0] if found[0] in keep else f"\ud800{found[0]}\ud801"

        return self.reserved.sub(mark, value) if isinstance(value, str) else value

    def encode(self, rendered: list[Rendered]) -> list[list[Sample]]:
        apart = [
            each.escaped or any(self._merges(each.text, at) for at, _ in each.spans) for each in rendered
        ]
        texts = ["" if skip else each.text for each, skip in zip(rendered, apart, strict=True)]
        encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False)
        return [
            self._at_once(each, encoding) or self._turn_by_turn(each)
            for each, encoding in zip(rendered, encodings, strict=True)
        ]

    def _at_once(self, rendered: Rendered, encoding: Any) -> list[Sample] | None:
        """The whole text's tokens serve when each prompt ends in the tokens that it has on its own."""
        text, ids = rendered.text, encoding.ids
        trained = np.zeros(len(ids), np.bool_)
        for start, end in rendered.spans:
            first = encoding.char_to_token(start)
            after = encoding.char_to_token(end) if end < len(text) else len(ids)
            if first is None or after is None or encoding.token_to_chars(first)[0] != start:
                return None
            ending = self._short(_tail(text, start))
            ending = ending[-3:] if len(ending) > 3 else ending[1:] or ending  # the cut may change the first
            if ids[first - len(ending) : first] != ending:
                return None
            trained[first : after + (after < len(ids) and encoding.token_to_chars(after)[0] < end)] = True
        return [Sample(np.array(ids, np.int64), trained)]

    def _turn_by_turn(self, rendered: Rendered) -> list[Sample]:
        """At inference a prompt is tokenized alone, so no token can span its end."""
        samples: list[tuple[list[int], list[bool]]] = []
        for start, end in rendered.spans:
            prompt = self._marked(rendered.text[:start], rendered.escaped)
            merges = not rendered.escaped and self._merges(rendered.text, start)
            whole = [] if merges else self._marked(rendered.text[:end], rendered.escaped)
            if whole[: len(prompt)] != prompt:
                whole = prompt + self._marked(rendered.text[start:end], rendered.escaped, inside=True)
            continues = samples and prompt[: len(samples[-1][0])] == samples[-1][0]
            trained = samples.pop()[1] if continues else []
            samples.append((whole, trained + [at >= len(prompt) for at in range(len(trained), len(whole))]))
        return [Sample(np.array(ids, np.int64), np.array(trained)) for ids, trained in samples]

    def _merges(self, text: str, start: int) -> bool:
        """Spots early the usual token that would span the end of a prompt: blanks on both sides of it."""
        if not text[start - 1 : start + 1].isspace():
            return False
        ending = self._short(tail := _tail(text, start))
        return self._short(tail + text[start : start + _NEAR])[: len(ending)] != ending

    def _marked(self, text: str, escaped: bool, *, inside: bool = False) -> list[int]:
        first, *rest = _MARK.split(text) if escaped else [text]
        ids = self._continued(self._plain, first) if inside else self._plain(first)
        for token, after in zip(rest[::2], rest[1::2], strict=True):
            spelled = self._continued(self._without_added, token or "")
            # The vocabulary may have it as an ordinary piece too.
            if token and self._tokenizer.token_to_id(token) in spelled:
                spelled = [
                    each for character in token for each in self._continued(self._without_added, character)
                ]
            ids += spelled + self._continued(self._plain, after)
        return ids

    def _plain(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def _without_added(self, text: str) -> list[int]:
        normalizer, splitter = self._tokenizer.normalizer, self._tokenizer.pre_tokenizer
        text = normalizer.normalize_str(text) if normalizer else text
        words = [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]
        return [token.id for word in words for token in self._tokenizer.model.tokenize(word)]

    def _continued(self, encode: Callable[[str], list[int]], text: str) -> list[int]:
        """The tokens of text from the middle of a longer one, where SentencePiece puts no space before it."""
        for lead in self._leads:
            alone = encode(lead)
            if encode(lead + text[:_NEAR])[: len(alone)] == alone:
                return encode(lead + text)[len(alone) :]
        return encode(text)


def _tail(text: str, end: int) -> str:
    """The last line of a prompt, which is mostly the same from one to the next."""
    tail = text[max(end - _NEAR, 0) : end]
    return tail[tail.rstrip().rfind("\n") + 1 :]
