"""Fine-tuning samples in the cache.

Each is one sequence of a `.bin`/`.idx` pair. Beside those, `.mask` has a byte for each token (1 where it is
trained), `.pos` three int32 positions for each token when the model has three axes, and `.json` the counts.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from primus_core.config.experiment import Experiment
from primus_core.data.batch import Sample
from primus_core.data.cache import Counts
from primus_core.data.cache import read_counts as read_counts
from primus_core.data.chat import Chat
from primus_core.data.columns import Columns, marked_out
from primus_core.data.conversations import FORMS, read_conversation, unnested
from primus_core.data.indexed import Block, read_lengths, read_tokens, write_tokens
from primus_core.data.pretokenized import TOKEN_FIELDS, pretokenized
from primus_core.data.records import Advance, Record, read_records
from primus_core.data.sources import Source
from primus_core.data.turns import Rendered
from primus_core.errors import ConfigError
from primus_core.files import replacing

_GROUP_CHARACTERS = 2**19
_GROUP_RECORDS = 2**11


class StoredSamples:
    def __init__(self, prefix: str) -> None:
        self._tokens, self.lengths = read_tokens(prefix), read_lengths(prefix)
        self._ends = self.lengths.cumsum()
        self._trained = np.memmap(prefix + ".mask", np.bool_, "r")
        placed = Path(prefix + ".pos").exists()
        self._positions = np.memmap(prefix + ".pos", "<i4", "r").reshape(-1, 3) if placed else None

    def __getitem__(self, index: int) -> Sample:
        span = slice(self._ends[index] - self.lengths[index], self._ends[index])
        positions = None if self._positions is None else np.asarray(self._positions[span].T, np.int64)
        return Sample(np.asarray(self._tokens[span], np.int64), np.asarray(self._trained[span]), positions)

    def count_trained(self) -> int:
        # Going through the map would keep the whole file resident.
        with Path(str(self._trained.filename)).open("rb") as mask:
            return sum(block.count(1) for block in iter(lambda: mask.read(2**20), b""))


class _Read(NamedTuple):
    place: str
    texts: list[Rendered]
    samples: list[Sample]


def write_samples(
    source: Source, chat: Chat, experiment: Experiment, advance: Advance, counts: Counts
) -> None:
    prefix, model = source.tokens.prefix, experiment.model
    columns = Columns(source.fields)
    header = columns.header([*FORMS, ("input_ids",)])
    records = (
        columns.renamed(each)
        for path in source.texts
        for whole in read_records(path, advance, header)
        for each in unnested(whole)
    )

    def blocks() -> Iterator[Block]:
        with ExitStack() as stack:
            mask = stack.enter_context(replacing(Path(prefix + ".mask")))
            places = stack.enter_context(replacing(Path(prefix + ".pos"))) if model.rope_sections else None
            for group in _encoded(_rendered(records, columns, chat, experiment, counts), chat):
                fitted = [each for found in group for each in _fit(found, experiment, counts)]
                for tokens, trained, positions in fitted:
                    mask.write(trained.tobytes())
                    if places:
                        counted = np.tile(np.arange(len(tokens)), (3, 1))
                        places.write((counted if positions is None else positions).T.astype("<i4").tobytes())
                if fitted:
                    lengths = np.array([len(each.tokens) for each in fitted])
                    yield (
                        np.concatenate([each.tokens for each in fitted]),
                        lengths,
                        np.ones(len(fitted), np.bool_),
                    )
            columns.check_all_seen(source.name)
            if not counts.kept + counts.truncated:
                raise ConfigError(
                    f"{source.name} has nothing to train on: {'; '.join(counts.losses()) or 'no records'}"
                )
        counts.metadata = sorted(columns.metadata)

    write_tokens(prefix, blocks(), model.vocab_size)


def _rendered(
    records: Iterable[Record], columns: Columns, chat: Chat, experiment: Experiment, counts: Counts
) -> Iterator[_Read]:
    model = experiment.model
    for record in records:
        if reason := marked_out(record):
            counts.drop(reason, record.place)
        elif record.has("input_ids"):
            columns.metadata.update(record.fields.keys() - TOKEN_FIELDS)
            sample = pretokenized(record, model.vocab_size, three_axes=bool(model.rope_sections))
            yield _Read(record.place, [], [sample])
        else:
            conversation = read_conversation(record, columns)
            texts = chat.render(record, conversation, columns)
            if texts and conversation.answers()[-1] < len(conversation.messages) - 1:
                counts.remark("with messages after the last trained answer, which are not used", record.place)
            if texts and any(
                each["role"] == "user" and not each["content"] for each in conversation.messages
            ):
                counts.remark("with an empty question", record.place)
            if texts and texts[-1].escaped:
                counts.remark("with a special token spelled in a message, which stays text", record.place)
            yield _Read(record.place, texts, [])


def _encoded(records: Iterable[_Read], chat: Chat) -> Iterator[list[_Read]]:
    """In groups that the tokenizer spreads over all cores."""
    group: list[_Read] = []
    size = 0

    def finished() -> list[_Read]:
        encoded = iter(chat.encode([text for each in group for text in each.texts]))
        for each in group:
            each.samples.extend(sample for _ in each.texts for sample in next(encoded))
        return group

    for record in records:
        group.append(record)
        size += sum(len(each.text) for each in record.texts) + sum(
            len(each.tokens) for each in record.samples
        )
        if size >= _GROUP_CHARACTERS or len(group) == _GROUP_RECORDS:
            yield finished()
            group, size = [], 0
    yield finished()


def _fit(record: _Read, experiment: Experiment, counts: Counts) -> list[Sample]:
    """Cut each sample after the last trained token that a row has room for, and count the record."""
    fitted, cut, room = [], False, experiment.data.seq_length + 1
    for tokens, trained, positions in record.samples:
        trained[:1] = False  # nothing comes before it to predict it from
        cut |= bool(trained[room:].any())
        if (inside := np.flatnonzero(trained[:room])).size:
            end = inside[-1] + 1
            fitted.append(
                Sample(tokens[:end], trained[:end], None if positions is None else positions[:, :end])
            )
    if cut and experiment.data.overlong == "drop":
        counts.drop("longer than data.seq_length", record.place)
        return []
    if not fitted:
        counts.drop("the prompt fills data.seq_length" if cut else "no answer to train on", record.place)
    elif cut:
        counts.truncated += 1
        counts.first.setdefault("truncated", record.place)
    else:
        counts.kept += 1
    return fitted
