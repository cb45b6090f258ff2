"""Tokens that lie in any number of shards, here or in an object store. Only what is asked for is read."""

import bisect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from primus_core.config.data import Data
from primus_core.data import indexed
from primus_core.data.cache import TokenCache
from primus_core.data.downloads import Downloads
from primus_core.data.local import LocalFile
from primus_core.data.remote import RemoteFile, find_file
from primus_core.data.token_files import Header, Shard, Tokens, missing_half
from primus_core.digests import BLOCKS, digest_of, each_in_parallel, file_stamp, sample_bytes, sampled_digest
from primus_core.errors import ConfigError
from primus_core.files import is_url, shown


def describe(prefix: str, cache: TokenCache, listed: Mapping[str, RemoteFile]) -> Shard:
    """The shard with its header. `listed` saves asking the store about its files."""
    if not is_url(prefix):
        return Shard(prefix, indexed.local_header(prefix))
    data, index = (_found(prefix + part, listed) for part in (".bin", ".idx"))
    stamp = ["header", prefix, data.version, index.version]
    header = cache.remembered(stamp, lambda: asdict(indexed.read_header(prefix, index, data.size)))
    return Shard(prefix, Header(**header), (data, index))


def _found(url: str, listed: Mapping[str, RemoteFile]) -> RemoteFile:
    if not (file := listed.get(url) or find_file(url)):
        raise missing_half(url)
    return file


def shard_digests(shard: Shard, cache: TokenCache, *, alone: bool) -> list[str]:
    """That of a small sample, then of a larger one if it is a source `alone`. The same wherever the shard lies."""
    blocks = [3, BLOCKS] if alone else [3]
    if shard.remote:
        data = shard.remote[0]
        stamp, sample = f"{data.url} {data.version}", partial(sample_bytes, data.size, data.read)
    else:
        path = Path(shard.prefix + ".bin")
        stamp, sample = file_stamp(path, path.stat()), partial(sampled_digest, path)
    key = [f"{count} blocks" for count in blocks]
    samples = cache.remembered([*key, stamp], lambda: " ".join(map(sample, blocks)))
    masks = [sampled_digest(mask)] if (mask := Path(shard.prefix + ".mask")).exists() else []
    return [digest_of([each, *masks]) for each in samples.split()]


class OpenShard:
    def __init__(self, shard: Shard, downloads: Downloads) -> None:
        assert shard.header
        self.prefix, self.header, self.remote = shard.prefix, shard.header, shard.remote
        self._dtype = np.dtype(shard.header.dtype)
        readers: list[indexed.Read] = (
            [partial(downloads.read, file) for file in shard.remote]
            if shard.remote
            else [LocalFile(shard.prefix + part).read for part in (".bin", ".idx")]
        )
        self._data, self._index = readers

    def read(self, span: range) -> NDArray[np.int64]:
        width = self._dtype.itemsize
        return np.frombuffer(self._data(span.start * width, len(span) * width), self._dtype).astype(np.int64)

    def document_starts(self, span: range) -> NDArray[np.int64]:
        return indexed.document_starts(self.header, self._index, span.start, span.stop)


class TokenSpan:
    """Stretches of shards, end to end. Slicing reads nothing."""

    def __init__(self, parts: Iterable[tuple[OpenShard, range]]) -> None:
        self.parts = [(shard, span) for shard, span in parts if span]
        self._starts = [0, *itertools.accumulate(len(span) for _, span in self.parts)]

    @classmethod
    def joined(cls, spans: Iterable["TokenSpan"]) -> "TokenSpan":
        return cls(part for each in spans for part in each.parts)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, cut: slice) -> "TokenSpan":
        start, stop, _ = cut.indices(len(self))
        first, last = bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        return TokenSpan(
            (shard, span[max(start - before, 0) : stop - before])
            for (shard, span), before in zip(self.parts[first:last], self._starts[first:last], strict=True)
        )

    def read(self, vocab_size: int) -> NDArray[np.int64]:
        pieces = [shard.read(span) for shard, span in self.parts]
        for (shard, _), piece in zip(self.parts, pieces, strict=True):
            if (bad := piece[(piece < 0) | (piece >= vocab_size)]).size:
                raise ConfigError(
                    f"{shown(shard.prefix)}.bin holds the token {bad[0]}, and model.vocab_size is {vocab_size}. "
                    "Was it written with another tokenizer?"
                )
        return np.concatenate(pieces)

    def sampled_digest(self) -> str:
        """The same however the tokens are divided into shards."""

        def read(start: int, count: int) -> bytes:
            return b"".join(shard.read(span).tobytes() for shard, span in self[start : start + count].parts)

        return sample_bytes(len(self), read)

    def document_starts(self) -> NDArray[np.int64]:
        """Counted from the start of this span. A stretch that starts inside a document starts one too."""
        found = [
            shard.document_starts(span) - span.start + at
            for (shard, span), at in zip(self.parts, self._starts[:-1], strict=True)
        ]
        return np.unique(np.concatenate([self._starts[:-1], *found]))


def open_tokens(sources: Sequence[Tokens], data: Data) -> list[TokenSpan]:
    cache, downloads = TokenCache(data), Downloads(data)
    unknown = list({shard.prefix for each in sources for shard in each.all_shards if not shard.header})
    described = dict(
        zip(unknown, each_in_parallel(lambda each: describe(each, cache, {}), unknown), strict=True)
    )

    def span(tokens: Tokens) -> TokenSpan:
        shards = [OpenShard(described.get(each.prefix, each), downloads) for each in tokens.all_shards]
        return TokenSpan((shard, range(shard.header.tokens)) for shard in shards)

    return list(map(span, sources))
