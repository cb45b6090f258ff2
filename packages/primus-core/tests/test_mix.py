"""Each source's position, across mixes."""

import time
from pathlib import Path

import numpy as np
import pytest

from primus_core import load_experiment
from primus_core.checkpoint.comparison import identified_sources
from primus_core.data.cursor import START
from primus_core.data.indexed import write_tokens
from primus_core.data.order import Blend
from primus_core.data.prepare import prepared_batches
from primus_core.digests import sampled_digest


@pytest.mark.parametrize("weights", [(1, 1), (3, 1, 0.001), tuple(range(1, 300))])
def test_a_blend_is_its_turns_in_order_of_time(weights):
    counts = np.maximum(np.rint(np.array(weights) / sum(weights) * 100_000), 1).astype(int)
    turns = sorted(
        ((turn + 0.5) / count, source, turn) for source, count in enumerate(counts) for turn in range(count)
    )
    blend, sources = Blend(weights), [source for _, source, _ in turns]
    assert list(map(blend, range(len(turns)))) == [each[1:] for each in turns]
    for index in (0, 1, 65_535, 65_536, 99_000):
        expected = np.bincount(sources[:index], minlength=len(counts)) + 2 * counts
        assert blend.counts_before(2 * len(turns) + index) == list(expected)


def write(name, first, count):
    """A token file whose every token is another number."""
    write_tokens(name, [(np.arange(first, first + count), np.array([count]), np.array([True]))], 2**17)


def batches(files, start=START, *settings):
    settings = [
        f"data.files={files}",
        "model.vocab_size=9000",
        "data.seq_length=4",
        "data.held_out=0",
        *settings,
    ]
    experiment = load_experiment(None, [*settings, "eval.steps=0"])
    return prepared_batches(identified_sources(experiment)[0], experiment, start)


def targets(made, start, stop):
    return made.train(range(start, stop)).targets.ravel().tolist()


def test_through_any_chain_of_mixes_no_row_comes_again_before_its_source_is_through(workdir):
    for number, name in enumerate("abc"):
        write(name, 1000 * number, 401)
    mixes = ["[a, b]", "[{path: b, weight: 1}, {path: c, weight: 2}]", "c", "[c, a, b]", "a"]
    seen, cursor = [], START
    for seed, files in enumerate(mixes):
        made = batches(files, cursor, f"train.seed={seed}")
        assert made.notes == []
        seen += targets(made, cursor.samples, cursor.samples + 30)
        cursor = made.cursor(cursor.samples + 30)
        cursor = type(cursor)(cursor.samples, 0, cursor.positions)
    assert len(set(seen)) == len(seen) == 600
    left = 100 - sum(token < 1000 for token in seen) // 4
    seen += targets(batches("a", cursor), 150, 150 + left)
    assert sorted(token for token in seen if token < 1000) == list(range(1, 401))


def test_another_seed_shuffles_what_is_left_of_a_pass(workdir):
    write("a", 0, 401)
    first = batches("a")
    second = batches("a", first.cursor(30), "train.seed=7")
    third = batches("a", second.cursor(60), "train.seed=8")
    assert targets(second, 30, 60) != targets(first, 30, 60)
    assert sorted(targets(first, 0, 30) + targets(second, 30, 60) + targets(third, 60, 100)) == [
        *range(1, 401)
    ]
    assert targets(third, 100, 200) == targets(batches("a", START, "train.seed=8"), 100, 200)


def test_entries_too_short_for_a_row_are_trained_together(workdir):
    write("a", 0, 3), write("b", 100, 3), write("c", 200, 12)
    made = batches("[a, b, c]")
    assert (made.train_rows, made.train_tokens) == (4, 18)
    assert sorted(targets(made, 0, 4)) == [1, 2, 100, 101, 102, *range(201, 212)]


def test_a_longer_context_goes_on_at_the_same_share_and_says_so(workdir):
    write("a", 0, 401)
    longer = batches("a", batches("a").cursor(150), "data.seq_length=8")
    assert [(each.done, each.rows) for each in longer.cursor(150).positions] == [(75, 50)]
    assert longer.cursor(150).in_mix == 75
    assert "some text can come again" in longer.notes[0]


def test_a_terabyte_of_tokens_is_told_apart_without_reading_it(workdir):
    def digest(size, ending):
        with Path("huge.bin").open("wb") as stream:
            stream.seek(size)
            stream.write(ending)
        return sampled_digest(Path("huge.bin"))

    began = time.process_time()
    assert len({digest(2**40, b"a"), digest(2**40, b"b"), digest(2**40 + 2, b"a"), digest(2**40, b"a")}) == 3
    assert time.process_time() - began < 2
    Path("huge.bin").unlink()
