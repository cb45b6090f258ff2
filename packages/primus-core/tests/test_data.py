"""Tokenizing, the cache, and the order of samples."""

import gzip
import json
import shlex
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from primus_core import ConfigError, load_experiment
from primus_core.data.batches import Batches
from primus_core.data.indexed import read_tokens
from primus_core.data.order import Blend, shuffled
from primus_core.data.prepare import prepare
from primus_core.data.sources import find_sources

TEXTS = ["Hello, wörld.", "Second\nrecord 🙂"]
JSONL = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
TOKENS = [token for text in TEXTS for token in [*text.encode(), 256]]


@pytest.fixture
def tokens_of(primus):
    def run(file, overrides=""):
        (found,) = primus(
            f"data prepare --json data.cache=cache data.files={shlex.quote(file)} {overrides}"
        ).json()
        return read_tokens(found["prefix"]).tolist()

    return run


def batches(overrides):
    experiment = load_experiment(None, shlex.split(f"data.cache=cache data.seq_length=8 {overrides}"))
    sources = find_sources(experiment)
    prepare(sources, experiment)
    return Batches(experiment, [s.tokens for s in sources.train], [s.tokens for s in sources.eval], 256)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL.encode()),
        ("bom.jsonl", JSONL.encode("utf-8-sig")),
        ("windows.JSONL", JSONL.replace("\n", "\r\n\r\n").encode("utf-16")),
        ("no final newline é.jsonl", JSONL.strip().encode()),
        ("[odd].jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)),
        ("lines.json", JSONL.encode()),
        ("list.json", json.dumps([{"text": text} for text in TEXTS], indent=2).encode("utf-16")),
        ("a.csv", f'Corpus\r\n\r\nid;Text\r\n1;{TEXTS[0]}\r\n;\r\n2;"{TEXTS[1]}"'.encode("utf-8-sig")),
    ],
)
def test_records_as_people_save_it(tokens_of, name, content):
    Path(name).write_bytes(content)
    assert tokens_of(name) == TOKENS


def test_parquet_text_files_globs_and_folders_agree(tokens_of):
    pyarrow.parquet.write_table(pyarrow.table({"body": TEXTS}), "a.parquet")
    Path("texts").mkdir()
    for number, text in enumerate(TEXTS):
        Path(f"texts/{number}.txt").write_text(text, newline="\r\n")
    assert (
        tokens_of("a.parquet", "data.text_field=body")
        == tokens_of("texts/*.txt")
        == tokens_of("texts")
        == TOKENS
    )


def test_a_long_text_is_tokenized_as_if_whole(tokens_of):
    text = "".join(f"Line {number}:  some words\n\n  and more.\n" for number in range(9000))
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([text], vocab_size=330, special_tokens=["<s>", "</s>"], show_progress=False)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    Path("tok").mkdir()
    tokenizer.save("tok/tokenizer.json")
    Path("tok/tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    Path("long.txt").write_text(text)
    assert tokens_of("long.txt", "data.tokenizer=tok") == [*tokenizer.encode(text).ids, 1]


def test_memory_does_not_grow_with_the_file(tokens_of, primus, monkeypatch):
    # With whole blocks, the peak depends on whether two threads happen to encode at once.
    monkeypatch.setattr("primus_core.data.prepare._BLOCK_CHARACTERS", 2**16)

    def peak(megabytes):
        Path("big.txt").write_text("some words\n" * (megabytes * 100_000))
        tracemalloc.start()
        assert primus("data prepare data.cache=cache data.files=big.txt").code == 0
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(60) < 1.5 * peak(12)


def test_the_cache_goes_by_content(primus):
    def status(file):
        return primus(f"data prepare --json data.cache=cache data.files={file}").json()[0]["status"]

    Path("a.txt").write_text("one")
    Path("b.txt").write_text("one")
    assert [status("a.txt"), status("b.txt")] == ["tokenized", "cached"]
    Path("a.txt").write_text("two")
    assert status("a.txt") == "tokenized"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "a.jsonl:3: expected one JSON object on each line"),
        (b'{"txet": "a"}', "a.jsonl:3: no field 'text' (found: txet)"),
        (b'{"text": [1]}', "a.jsonl:3: 'text' should be text, and is [1]"),
        (b"[1]", "a.jsonl:3: expected one object on each line"),
        (b'{"text": "caf\xe9"}', "a.jsonl:3: this is not UTF-8"),
        (b'{"text": "\\ud83d"}', "a.jsonl:3: 'text' holds half of a surrogate pair"),
    ],
)
def test_a_bad_record_is_reported_with_file_and_line_and_caches_nothing(primus, line, message):
    Path("a.jsonl").write_bytes(JSONL.encode() + line)
    result = primus("data prepare data.cache=cache data.files=a.jsonl")
    assert result.code == 2
    assert message in result.err
    assert [path for path in Path("cache").rglob("*.*") if path.suffix != ".lock"] == []


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "a.txt holds no text"),
        ("a.txt.gz", gzip.compress(b"abc" * 99, mtime=0)[:-9], "cannot read this file"),
        ("a.parquet", b"nonsense", "cannot read this Parquet file"),
        ("a.docx", b"x", "cannot tell the format"),
        ("a.bin", b"xx", "a.idx is missing"),
    ],
)
def test_bad_files(primus, name, content, message):
    Path(name).write_bytes(content)
    result = primus(f"data prepare data.cache=cache data.files={name}")
    assert result.code == 2
    assert message in result.err


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 300), st.integers(0, 2**31), st.integers(0, 5))
def test_each_pass_visits_every_row_once(rows, seed, epoch):
    assert sorted(shuffled(epoch * rows + index, rows, seed) for index in range(rows)) == list(range(rows))


def test_the_order_is_fixed_for_good_and_differs_by_seed_and_pass():
    def order(seed, epoch):
        return [shuffled(epoch * 1000 + index, 1000, seed) for index in range(5)]

    assert order(1234, 0) == [760, 785, 689, 77, 225]
    assert order(1, 0) != order(1234, 0) != order(1234, 1)


@settings(derandomize=True, max_examples=10, deadline=None)
@given(st.lists(st.floats(0.05, 5), min_size=1, max_size=4), st.integers(0, 10**6))
def test_any_stretch_of_a_blend_keeps_its_proportions(weights, start):
    picks = list(map(Blend(weights), range(start, start + 500)))
    for source, weight in enumerate(weights):
        turns = [turn for each, turn in picks if each == source]
        assert len(turns) == pytest.approx(500 * weight / sum(weights), abs=3)
        assert np.all(np.diff(turns) == 1)


def test_a_blend_draws_rows_by_weight(workdir):
    Path("a.txt").write_text("a" * 5000)
    Path("b.txt").write_text("b" * 100)
    data = batches("data.files='[{path: a.txt, weight: 1}, {path: b.txt, weight: 3}]'")
    assert Counter(data.train(range(400)).tokens[:, 0].tolist()) == {ord("a"): 100, ord("b"): 300}


def test_held_out_tokens_are_never_trained_on_and_are_evaluated_once(workdir):
    Path("a.txt").write_text("t" * 150 + "h" * 49)
    data = batches("data.files=a.txt data.held_out=0.25")
    trained, held = data.train(range(100)), data.eval(range(100))
    assert set(trained.targets.ravel()) == {ord("t")}
    assert Counter(held.targets[held.loss_mask].tolist()) == {ord("h"): 48, 256: 1}


def test_targets_follow_their_tokens_across_files(workdir):
    Path("a.txt").write_text("abc")
    Path("b.txt").write_text("defghi")
    Path("c.txt").write_text("held")
    batch = batches("data.files=[a.txt,b.txt] data.eval_files=c.txt data.mask_eos=true").train([0])
    assert batch.tokens.tolist() == [[*b"abc", 256, *b"defg"]]
    assert batch.targets.tolist() == [[*b"bc", 256, *b"defgh"]]
    assert np.flatnonzero(~batch.loss_mask).tolist() == [3]


def test_too_little_data_is_refused(workdir):
    Path("a.txt").write_text("abc")
    with pytest.raises(ConfigError, match="one row needs 9"):
        batches("data.files=a.txt")
