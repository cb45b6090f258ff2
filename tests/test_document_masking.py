"""`data.document_masking`: boundaries come from the index, and runs follow transformers on each document alone."""

import shlex
from pathlib import Path

import numpy as np
import pytest
from harness.corpora import write_short_texts
from harness.oracle import assert_follows, replay
from harness.tiers import named, nightly

from primus_core import load_experiment
from primus_core.data.indexed import write_tokens
from primus_core.data.prepare import prepared_batches
from primus_core.data.sources import find_sources

MASKED = "data.files=short.jsonl data.held_out=0.1 data.document_masking=true model.init=portable"


def prepared(overrides):
    experiment = load_experiment(None, shlex.split(f"data.cache=cache model.vocab_size=9000 {overrides}"))
    return prepared_batches(find_sources(experiment), experiment)


def write_numbered(prefix, first):
    """Every token is its document's number. A document has up to three sequences, and some are empty."""
    random = np.random.default_rng(first)
    lengths = random.choice([0, 1, 2, 5, 30], 300)
    ends = np.append(random.random(299) < 0.6, True)
    numbers = first + np.cumsum(ends) - ends
    write_tokens(str(Path(prefix).absolute()), [(numbers.repeat(lengths), lengths, ends)], 9000)


@pytest.mark.parametrize("files", ["a", "[a,b,c]", "[{path: a, weight: 1}, {path: b, weight: 3}]"])
def test_segments_are_the_documents_of_the_index(files, workdir):
    for number, name in enumerate("abc"):
        write_numbered(name, 1 + 1000 * number)
    settings = f"data.files='{files}' data.seq_length=24 data.held_out=0.1"
    plain, masked = prepared(settings), prepared(f"{settings} data.document_masking=true")
    most = 0
    for read in ("train", "eval"):
        rows = range(2 * masked.train_rows if read == "train" else -(-(masked.eval_tokens - 1) // 24))
        whole, batch = getattr(plain, read)(rows), getattr(masked, read)(rows)
        for name in ("tokens", "targets", "loss_mask", "count"):
            assert np.array_equal(getattr(batch, name), getattr(whole, name))
        begins = np.diff(batch.tokens, prepend=-1) != 0
        assert np.array_equal(batch.segments, begins.cumsum(1) - 1)
        assert np.array_equal(batch.positions == 0, begins)
        assert (np.diff(batch.positions)[~begins[:, 1:]] == 1).all()
        most = max(most, batch.segments.max() + 1)
    assert most <= masked.most_segments <= most + 2


def test_an_end_token_inside_a_document_is_no_boundary(workdir):
    block = np.full(40, 256), np.array([10, 30]), np.array([True, True])
    write_tokens(str(workdir / "a"), [block], 9000)
    batches = prepared(
        "data.files=a data.seq_length=39 data.held_out=0 eval.steps=0 data.document_masking=true"
    )
    assert batches.train([0]).segments.tolist() == [[0] * 10 + [1] * 29]


def test_a_source_of_one_document_is_noted(workdir):
    write_numbered("many", 1)
    Path("one.txt").write_text("A single document. " * 9)
    batches = prepared("data.files=[many,one.txt] data.seq_length=8 data.document_masking=true")
    assert batches.notes == [
        "one.txt is a single document, so data.document_masking has nothing to keep apart in it"
    ]


def test_megatrons_own_keys_ask_for_it(primus):
    for keys in ("--reset-attention-mask --reset-position-ids", "--dataloader-inter-document-masking"):
        plan = primus(f"train --dry-run --launch.device cpu {keys}", "megatron").json()
        assert plan["experiment"]["data"]["document_masking"]
        assert "reset_position_ids" not in plan["native"]
    assert "Set data.document_masking" in primus("config check --reset-position-ids", "megatron").err


@pytest.mark.parametrize(
    "overrides",
    named(
        {
            "megatron": nightly("backend=megatron"),
            "titan": nightly("backend=titan parallel.tensor=2"),
            "maxtext": nightly("backend=maxtext"),
            "megatron-pipeline": nightly("backend=megatron parallel.pipeline=2 parallel.tensor=2"),
        }
    ),
)
def test_a_run_follows_transformers_on_the_documents_one_by_one(overrides, train):
    write_short_texts()
    result = train(f"{MASKED} {overrides}")
    assert_follows(result, replay(result))
