"""Tokenizing text files, in parallel and in bounded memory."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from primus_core.config.experiment import Experiment
from primus_core.data.batches import Batches
from primus_core.data.cache import Counts, finish, is_complete, read_counts
from primus_core.data.chat import Chat
from primus_core.data.cursor import START, Cursor
from primus_core.data.indexed import Block, write_tokens
from primus_core.data.pieces import Documents, Piece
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
        if not source.texts or sources.tokenizer is None or is_complete(source.tokens.prefix):
            continue
        # Runs that start together share the work of the first.
        with FileLock(source.tokens.prefix + ".lock"):
            if not is_complete(source.tokens.prefix):
                _tokenize(source, sources.tokenizer, sources.chat, experiment)
                made.append(source)
    return made


def prepared_batches(sources: Sources, experiment: Experiment, start: Cursor = START) -> Batches:
    prepare(sources, experiment)
    train, held = ([source.tokens for source in each] for each in (sources.train, sources.eval))
    batches = Batches(experiment, train, held, sources.tokenizer.eos if sources.tokenizer else None, start)
    counts = [read_counts(each.tokens.prefix) for each in (*sources.train, *sources.eval) if each.texts]
    batches.notes += [f"of {each.total():,} records, {loss}" for each in counts for loss in each.losses()]
    return batches


def _tokenize(source: Source, tokenizer: Tokenizer, chat: Chat | None, experiment: Experiment) -> None:
    total, prefix = sum(path.stat().st_size for path in source.texts), source.tokens.prefix
    counts, vocab_size = Counts(), experiment.model.vocab_size
    with byte_progress(f"Tokenizing {source.name}", total) as advance:
        if chat:
            write_samples(source, chat, experiment, advance, counts)
        else:
            documents = Documents(source.text_field, tokenizer, vocab_size, counts)
            pieces = (piece for path in source.texts for piece in documents.read(path, advance))
            write_tokens(prefix, _blocks(pieces, tokenizer, source.name, counts), vocab_size)
    finish(prefix, counts)


def _blocks(
    pieces: Iterable[Piece | NDArray[np.int64]], tokenizer: Tokenizer, name: str, counts: Counts
) -> Iterator[Block]:
    waiting: deque[Future[tuple[Block, int]]] = deque()

    def oldest() -> Block:
        block, special = waiting.popleft().result()
        counts.special_tokens += special
        return block

    with ThreadPoolExecutor(_IN_FLIGHT) as pool:
        for kind, alike in itertools.groupby(pieces, type):
            for group in _groups(alike):
                if len(waiting) == _IN_FLIGHT:
                    yield oldest()
                waiting.append(
                    pool.submit(_encode, group, tokenizer) if kind is Piece else pool.submit(_join, group)
                )
        if not waiting:
            raise ConfigError(f"{name} holds no text")
        while waiting:
            yield oldest()


def _groups(pieces: Iterable[Piece | NDArray[np.int64]]) -> Iterator[list[Any]]:
    group, size = [], 0
    for piece in pieces:
        group.append(piece)
        size += len(piece.text) if isinstance(piece, Piece) else piece.nbytes
        if size >= _BLOCK_CHARACTERS or len(group) == _BLOCK_PIECES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _join(documents: list[NDArray[np.int64]]) -> tuple[Block, int]:
    lengths = np.array([len(each) for each in documents])
    return (np.concatenate(documents), lengths, np.ones(len(documents), np.bool_)), 0


def _encode(pieces: list[Piece], tokenizer: Tokenizer) -> tuple[Block, int]:
    """Also gives the number of special tokens that the text spelled."""
    tokens, counts = tokenizer.encode([piece.text for piece in pieces])
    before = np.array([piece.first for piece in pieces]) * len(tokenizer.bos)
    last = np.array([piece.last for piece in pieces])
    lengths = before + counts + last
    starts = lengths.cumsum() - lengths
    block = np.full(lengths.sum(), tokenizer.eos, np.int32)
    block[np.arange(len(tokens)) + np.repeat(starts + before - (counts.cumsum() - counts), counts)] = tokens
    for offset, token in enumerate(tokenizer.bos):
        block[starts[before > 0] + offset] = token
    special = np.zeros(tokenizer.vocab_size, np.bool_)
    special[list(tokenizer.special)] = True
    return (block, lengths, last), int(np.count_nonzero(special[tokens])) if tokenizer.special else 0
