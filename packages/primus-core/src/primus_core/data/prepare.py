"""Tokenizing text files, shard by shard, in parallel and in bounded memory."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from filelock import Timeout
from numpy.typing import NDArray

from primus_core.config.experiment import Experiment
from primus_core.data.batches import Batches
from primus_core.data.cache import Counts, finish
from primus_core.data.chat import Chat
from primus_core.data.cursor import START, Cursor
from primus_core.data.indexed import Block, write_tokens
from primus_core.data.pieces import Documents, Piece
from primus_core.data.records import Advance
from primus_core.data.samples import write_samples
from primus_core.data.shards import describe, shard_digests
from primus_core.data.sources import Source, Sources, Tokenization, find_entries, open_cache
from primus_core.data.text_shards import TextFiles, copying, groups_of, size_of
from primus_core.data.token_files import Tokens
from primus_core.data.tokenizer import Tokenizer
from primus_core.digests import each_in_parallel
from primus_core.errors import ConfigError
from primus_core.files import shown
from primus_core.terminal import byte_progress

_BLOCK_CHARACTERS = 2**21
_BLOCK_PIECES = 2**13
# The tokenizer spreads each block over all cores. A second block keeps them busy while this thread reads.
_IN_FLIGHT = 2


def prepare(sources: Sources, experiment: Experiment) -> set[str]:
    """Tokenize whatever the cache lacks, and return those shards' prefixes."""
    made: set[str] = set()
    for source in sources.train + sources.eval:
        if source.texts:
            made |= _prepare_source(source, sources.tokenizer, sources.chat, experiment)
            if not sources.chat and not source.counts().kept:
                raise ConfigError(f"{source.name} holds no text")
    return made


def prepare_part(
    experiment: Experiment, part: int, parts: int, *, only_remote: bool = False
) -> dict[str, bool]:
    """Every `parts`-th shard, without reading the others. Tells for each prefix whether it was tokenized now.

    A remote file is downloaded once, where `find_sources` and `prepare` would each download it.
    """
    cache = open_cache(experiment)
    train, held = find_entries(experiment, cache)
    evaluated = {path.resolve() for entry in held for path in entry.paths}
    for entry in train if evaluated else ():
        entry.pass_over({path: "in data.eval_files" for path in entry.paths if path.resolve() in evaluated})
    entries = [entry for entry in train + held if entry.remote or not only_remote]
    pairs = [
        (prefix, bool(entry.weight) and len(entry.paths) > 1)
        for entry in entries
        for prefix in entry.token_prefixes
    ]
    pairs = pairs[part::parts] if parts > 1 else []  # so that no later start has to sample them
    each_in_parallel(
        lambda pair: shard_digests(describe(pair[0], cache, {}), cache, alone=not pair[1]), pairs
    )
    found = {prefix: False for prefix, _ in pairs}
    conversations = experiment.objective.conversations
    groups = [(entry, each) for entry in entries for each in groups_of(entry, conversations=conversations)]
    if not groups:
        return found
    tokenization = Tokenization(experiment, cache, texts=True)
    for entry, group in groups[part::parts]:
        with copying(entry.remote, cache) as files:
            source = tokenization.source(entry, [group], files.digests(group))
            source = replace(source, name=shown(group[0])) if len(group) == 1 else source
            made = _prepare_source(source, tokenization.tokenizer, tokenization.chat, experiment, files)
        found[source.tokens.prefix] = bool(made) or found.get(source.tokens.prefix, False)
    return found


def prepared_batches(sources: Sources, experiment: Experiment, start: Cursor = START) -> Batches:
    prepare(sources, experiment)
    train, held = ([source.tokens for source in each] for each in (sources.train, sources.eval))
    batches = Batches(experiment, train, held, sources.tokenizer.eos if sources.tokenizer else None, start)
    counts = [each.counts() for each in (*sources.train, *sources.eval) if each.texts]
    batches.notes += [f"of {each.total():,} records, {loss}" for each in counts for loss in each.losses()]
    if experiment.data.document_masking:
        batches.notes += [
            f"{source.name} is a single document, so data.document_masking has nothing to keep apart in it"
            for source in sources.train
            if batches.count_documents(source.tokens) <= 1
        ]
    return batches


def _prepare_source(
    source: Source,
    tokenizer: Tokenizer | None,
    chat: Chat | None,
    experiment: Experiment,
    copies: TextFiles | None = None,
) -> set[str]:
    assert tokenizer
    cache, made = source.cache, set[str]()
    shards = zip(source.tokens.shards, source.groups, strict=True)
    missing = {shard.prefix: texts for shard, texts in shards if not cache.has(shard.prefix)}
    if not missing:
        return made
    total = sum(size_of(path, source.remote) for texts in missing.values() for path in texts)
    with byte_progress(f"Tokenizing {source.name}", total) as advance:
        # Commands that start together share the work: each first leaves out the shards that another is at.
        for wait, (prefix, texts) in itertools.product((False, True), missing.items()):
            if prefix in made:
                continue
            with suppress(Timeout), cache.writing(prefix, wait=wait) as target:
                if target:
                    with nullcontext(copies) if copies else copying(source.remote, cache) as files:
                        shard = replace(source, tokens=Tokens(target), texts=files.local(texts))
                        _tokenize(shard, tokenizer, chat, experiment, advance)
                    made.add(prefix)
    return made


def _tokenize(
    source: Source, tokenizer: Tokenizer, chat: Chat | None, experiment: Experiment, advance: Advance
) -> None:
    prefix, counts, vocab_size = source.tokens.prefix, Counts(), experiment.model.vocab_size
    if chat:
        write_samples(source, chat, experiment, advance, counts)
    else:
        documents = Documents(source.text_field, tokenizer, vocab_size, counts)
        pieces = (piece for path in source.texts for piece in documents.read(path, advance))
        write_tokens(prefix, _blocks(pieces, tokenizer, counts), vocab_size)
    finish(prefix, counts)


def _blocks(
    pieces: Iterable[Piece | NDArray[np.int64]], tokenizer: Tokenizer, counts: Counts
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
