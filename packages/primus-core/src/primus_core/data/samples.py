"""Fine-tuning samples in the cache.

Each is one sequence of a `.bin`/`.idx` pair. Beside those, `.mask` has a byte for each token (1 where it is
trained), `.pos` three int32 positions for each token when the model has three axes, and `.json` the counts.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from primus_core.config.experiment import Experiment
from primus_core.data.batch import Sample
from primus_core.data.chat import ALL_FORMS, Chat, pretokenized
from primus_core.data.conversations import unnested
from primus_core.data.indexed import Block, read_lengths, read_tokens, write_tokens
from primus_core.data.records import Advance, Record, read_records
from primus_core.data.template import Rendered
from primus_core.errors import ConfigError
from primus_core.files import replacing, write_whole

_GROUP_CHARACTERS = 2**19
_GROUP_RECORDS = 2**11
_NO_ANSWER, _NO_ROOM = "no answer to train on", "the prompt fills data.seq_length"


@dataclass
class Counts:
    """Of records. Those that are kept whole, truncated and dropped add up to all."""

    kept: int = 0
    truncated: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    """By reason."""
    first: dict[str, str] = field(default_factory=dict)
    """The place of the first record that was `truncated`, and of the first dropped for each reason."""

    def total(self) -> int:
        return self.kept + self.truncated + sum(self.dropped.values())

    def losses(self) -> list[str]:
        """A phrase for each way in which records were cut or left out."""
        cut = f"{self.truncated:,} truncated to data.seq_length (first: {self.first.get('truncated')})"
        return [cut] * bool(self.truncated) + [
            f"{count:,} dropped: {reason} (first: {self.first[reason]})"
            for reason, count in self.dropped.items()
        ]


def read_counts(prefix: str) -> Counts:
    return Counts(**json.loads(Path(prefix + ".json").read_text()))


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
        return int(np.count_nonzero(self._trained))


def write_samples(
    prefix: str, name: str, paths: Iterable[Path], chat: Chat, experiment: Experiment, advance: Advance
) -> None:
    records = (
        each for path in paths for whole in read_records(path, advance, ALL_FORMS) for each in unnested(whole)
    )
    counts, model = Counts(), experiment.model

    def blocks() -> Iterator[Block]:
        with ExitStack() as stack:
            mask = stack.enter_context(replacing(Path(prefix + ".mask")))
            places = stack.enter_context(replacing(Path(prefix + ".pos"))) if model.rope_sections else None
            for group in _encoded(records, chat, experiment):
                fitted = [
                    each for found in group for each in _fit(*found, experiment.data.seq_length, counts)
                ]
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
            if not counts.kept + counts.truncated:
                raise ConfigError(
                    f"{name} has nothing to train on: {'; '.join(counts.losses()) or 'no records'}"
                )
        write_whole(Path(prefix + ".json"), json.dumps(asdict(counts)))

    write_tokens(prefix, blocks(), model.vocab_size)


def _encoded(
    records: Iterable[Record], chat: Chat, experiment: Experiment
) -> Iterator[list[tuple[str, list[Sample]]]]:
    """Each record's place and samples, in groups that the tokenizer spreads over all cores."""
    model = experiment.model
    group: list[tuple[str, list[Rendered], list[Sample]]] = []
    size = 0

    def finished() -> list[tuple[str, list[Sample]]]:
        encoded = iter(chat.encode([text for _, texts, _ in group for text in texts]))
        return [(place, ready + [next(encoded) for _ in texts]) for place, texts, ready in group]

    for record in records:
        if record.fields.get("input_ids") is None:
            texts = chat.render(record)
            group.append((record.place, texts, []))
            size += sum(len(each.text) for each in texts)
        else:
            sample = pretokenized(record, model.vocab_size, three_axes=bool(model.rope_sections))
            group.append((record.place, [], [sample]))
            size += len(sample.tokens)
        if size >= _GROUP_CHARACTERS or len(group) == _GROUP_RECORDS:
            yield finished()
            group, size = [], 0
    yield finished()


def _fit(place: str, samples: list[Sample], seq_length: int, counts: Counts) -> list[Sample]:
    """Cut each sample after the last trained token that a row has room for, and count the record."""
    fitted, cut = [], False
    for tokens, trained, positions in samples:
        trained[:1] = False  # nothing comes before it to predict it from
        cut |= bool(trained[seq_length + 1 :].any())
        if (inside := np.flatnonzero(trained[: seq_length + 1])).size:
            end = inside[-1] + 1
            fitted.append(
                Sample(tokens[:end], trained[:end], None if positions is None else positions[:, :end])
            )
    if not fitted:
        reason = _NO_ROOM if cut else _NO_ANSWER
        counts.dropped[reason] = counts.dropped.get(reason, 0) + 1
        counts.first.setdefault(reason, place)
    elif cut:
        counts.truncated += 1
        counts.first.setdefault("truncated", place)
    else:
        counts.kept += 1
    return fitted
