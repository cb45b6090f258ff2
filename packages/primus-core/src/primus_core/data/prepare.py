"""Tokenizing text files, in parallel and in bounded memory."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from filelock import FileLock

from primus_core.config.experiment import Experiment
from primus_core.data.batches import Batches
from primus_core.data.chat import Chat
from primus_core.data.cursor import START, Cursor
from primus_core.data.indexed import Block, write_tokens
from primus_core.data.pieces import Piece, read_pieces
from primus_core.data.samples import write_samples
from primus_core.data.sources import Source, Sources
from primus_core.data.tokenizer import Tokenizer
from primus_core.errors import ConfigError
from primus_core.terminal import byte_progress

_BLOCK_CHARACTERS = 2**21
_BLOCK_PIECES = 2**13
# The tokenizer spreads each block over all cores. A second block keeps them busy while this thread reads.
_IN_FLIGHT = 2


def prepare(sources: Sources, experiment: Experiment) -> list[Source]:
    """Tokenize whatever the cache lacks, and return those sources."""
    made = []
    for source in sources.train + sources.eval:
        index = Path(source.tokens.prefix + ".idx")
        if index.exists() or sources.tokenizer is None:
            continue
        # Runs that start together share the work of the first.
        with FileLock(source.tokens.prefix + ".lock"):
            if not index.exists():
                _tokenize(source, sources.tokenizer, sources.chat, experiment)
                made.append(source)
    return made


def prepared_batches(sources: Sources, experiment: Experiment, start: Cursor = START) -> Batches:
    prepare(sources, experiment)
    train, held = ([source.tokens for source in each] for each in (sources.train, sources.eval))
    return Batches(experiment, train, held, sources.tokenizer.eos if sources.tokenizer else None, start)


def _tokenize(source: Source, tokenizer: Tokenizer, chat: Chat | None, experiment: Experiment) -> None:
    total, prefix = sum(path.stat().st_size for path in source.texts), source.tokens.prefix
    with byte_progress(f"Tokenizing {source.name}", total) as advance:
        if chat:
            write_samples(prefix, source.name, source.texts, chat, experiment, advance)
            return
        field = experiment.data.text_field
        pieces = (piece for path in source.texts for piece in read_pieces(path, field, advance))
        write_tokens(prefix, _blocks(pieces, tokenizer, source.name), tokenizer.vocab_size)


def _blocks(pieces: Iterable[Piece], tokenizer: Tokenizer, name: str) -> Iterator[Block]:
    waiting: deque[Future[Block]] = deque()
    with ThreadPoolExecutor(_IN_FLIGHT) as pool:
        for group in _groups(pieces):
            if len(waiting) == _IN_FLIGHT:
                yield waiting.popleft().result()
            waiting.append(pool.submit(_encode, group, tokenizer))
        if not waiting:
            raise ConfigError(f"{name} holds no text")
        yield from (future.result() for future in waiting)


def _groups(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    group: list[Piece] = []
    size = 0
    for piece in pieces:
        group.append(piece)
        size += len(piece.text)
        if size >= _BLOCK_CHARACTERS or len(group) == _BLOCK_PIECES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _encode(pieces: list[Piece], tokenizer: Tokenizer) -> Block:
    tokens, counts = tokenizer.encode([piece.text for piece in pieces])
    before = np.array([piece.first for piece in pieces]) * len(tokenizer.bos)
    last = np.array([piece.last for piece in pieces])
    lengths = before + counts + last
    starts = lengths.cumsum() - lengths
    block = np.full(lengths.sum(), tokenizer.eos, np.int32)
    block[np.arange(len(tokens)) + np.repeat(starts + before - (counts.cumsum() - counts), counts)] = tokens
    for offset, token in enumerate(tokenizer.bos):
        block[starts[before > 0] + offset] = token
    return block, lengths, last
