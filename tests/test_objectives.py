"""An objective that a package adds: its records reach the batches, and its loss trains on the PyTorch backends."""

import dataclasses
import os
import shlex
from pathlib import Path

import pytest
from harness import ranking
from harness.chats import chat, write_records

from primus_core import Objective, load_experiment
from primus_core.config.objective import objectives
from primus_core.data.prepare import prepared_batches
from primus_core.data.sources import find_sources

RANK = "train.task=rank data.files=pairs.jsonl data.cache=cache data.seq_length=48 data.held_out=0.11"


@pytest.fixture(autouse=True)
def _installed(workdir, monkeypatch):
    (info := workdir / "site/ranking-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: ranking\nVersion: 1\n")
    (info / "entry_points.txt").write_text(ranking.ENTRY_POINTS)
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.setenv("PYTHONPATH", f"{info.parent}{os.pathsep}{Path(__file__).parent}", prepend=os.pathsep)
    write_records("pairs.jsonl", ranking.pairs())
    objectives.cache_clear()
    yield
    objectives.cache_clear()


def prepared(overrides):
    experiment = load_experiment(None, shlex.split(overrides))
    return prepared_batches(find_sources(experiment), experiment)


def samples_in(batch):
    """Row after row: each sample's row, tokens, weights of its targets, and margin."""
    margins = iter(batch.per_sample["margin"].tolist())
    for row, segments in enumerate(batch.segments):
        for segment in sorted(set(segments[~batch.padding[row]])):
            own = row, segments == segment
            tokens = [batch.tokens[own][0], *batch.targets[own]]
            yield row, tokens, batch.per_token["token_weights"][own].tolist(), next(margins)
    assert next(margins, None) is None


@pytest.mark.parametrize("packing", [True, False])
def test_each_pair_comes_once_side_by_side_with_its_arrays(packing):
    batches = prepared(f"{RANK} data.packing={packing}")
    trained, held = batches.train(range(batches.train_rows)), batches.eval(range(8))
    assert (batches.train_rows < 35) == packing
    assert not trained.per_token["token_weights"][trained.padding].any()
    for batch, records in ((trained, ranking.pairs()[:35]), (held, ranking.pairs()[35:])):
        found = list(samples_in(batch))
        assert batch.count == len(records)
        assert [each[0] for each in found[0::2]] == [each[0] for each in found[1::2]]
        assert [each[1:] for each in sorted(found, key=lambda each: each[3])] == [
            (record[side]["input_ids"], record[side]["token_weights"][1:], record["margin"])
            for record in records
            for side in ("better", "worse")
        ]
    assert batches.eval([99]).per_sample["margin"].shape == (0,)


def test_arrays_lose_the_padding_and_the_tail_that_their_tokens_lose():
    def answer(trained):
        labels = [token if token in trained else -100 for token in range(7)]
        mask = [0, 1, 1, 1, 1, 1, 1]
        return {
            "input_ids": [*range(7)],
            "labels": labels,
            "attention_mask": mask,
            "token_weights": [*range(7)],
        }

    pairs = [{"better": answer(range(7)), "worse": answer(worse), "margin": 1} for worse in ([2], [6])]
    write_records("pairs.jsonl", pairs)
    batches = prepared(f"{RANK} data.seq_length=6 data.held_out=0 eval.steps=0")
    assert list(samples_in(batches.train([0]))) == [(0, [1, 2, 3, 4], [2, 3, 4], 1), (0, [1, 2], [2], 1)]
    assert batches.train_rows == 1, "a pair goes whole, when one side has nothing left"
    assert "1 dropped: the prompt fills data.seq_length (first: pairs.jsonl:2)" in " ".join(batches.notes)


def test_a_field_of_a_conversation_becomes_an_array_and_gets_a_cache_of_its_own(monkeypatch):
    weighted = Objective(per_sample=("score",))
    monkeypatch.setitem(objectives(), "weighted", weighted)
    monkeypatch.setitem(objectives(), "same", dataclasses.replace(objectives()["sft"], loss="other:loss"))
    write_records("pairs.jsonl", [chat("Q", "A") | {"score": 0.25}])
    settings = f"{RANK} data.held_out=0 eval.steps=0 train.task="
    assert prepared(settings + "sft").train([0]).per_sample == {}
    prepared(settings + "same")
    assert len(list(Path("cache").rglob("*.idx"))) == 1
    assert prepared(settings + "weighted").train([0]).per_sample["score"].tolist() == [0.25]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record: record.pop("worse"), "this record has no 'worse' answer"),
        (lambda record: record.update(margin=None), "'margin' should be a number, and is None"),
        (lambda record: record.update(margin=1e99), "'margin' should be a number, and is 1e+99"),
        (
            lambda record: record["worse"].update(token_weights=[1]),
            "'token_weights' should be a number for each",
        ),
        (lambda record: record.update(worse=chat("Q", "A")), "train.task rank needs 'input_ids'"),
    ],
)
def test_a_bad_record_is_refused_with_its_place(primus, change, message):
    records = ranking.pairs(3)
    change(records[1])
    write_records("pairs.jsonl", records)
    result = primus(f"data prepare {RANK}")
    assert result.code == 2
    assert f"pairs.jsonl:2: {message}" in result.err


def test_documents_cannot_have_further_arrays():
    with pytest.raises(ValueError, match="only an objective that reads conversations"):
        Objective(conversations=False, per_sample=("score",))


def test_a_misspelt_task_is_told_of_those_installed(primus):
    result = primus("config check train.task=rnak")
    assert result.code == 2
    assert "expected one of rank, pretrain, sft; got 'rnak'. Did you mean" in result.err


def test_maxtext_refuses_a_loss_that_it_does_not_have(primus):
    result = primus(f"train {RANK} --dry-run --launch.device cpu", "maxtext")
    assert result.code == 2
    assert "train.task: rank is not supported on MaxText: its loss needs PyTorch" in result.err
