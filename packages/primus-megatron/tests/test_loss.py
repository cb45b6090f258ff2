"""The loss is one sum over tokens, divided once; and the data is Megatron's own format."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from harness.oracle import assert_follows, open_model, replay
from harness.tiers import nightly, slow
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from primus_core import load_experiment
from primus_core.config.schedule import Schedule

pytestmark = pytest.mark.e2e


def test_evaluation_weighs_tokens_and_not_batches(train, primus):
    # Eleven tokens make one row with nine targets and another with one, in a micro-batch each.
    Path("held.txt").write_text("the thing~")
    run = train(
        "data.eval_files=held.txt data.seq_length=9 train.micro_batch_size=1 train.global_batch_size=1"
    )
    primus(f"export {run.folder} --to exported")
    model, ids = open_model("exported"), torch.tensor([*b"the thing~", 256])
    sums = [
        torch.nn.functional.cross_entropy(model(row[None, :-1]).logits[0], row[1:], reduction="sum").item()
        for row in (ids[:10], ids[9:])
    ]
    assert abs(sum(sums) / 10 - (sums[0] / 9 + sums[1]) / 2) > 0.1, "the two ways to average should differ"
    assert run.column("loss", "eval") == pytest.approx([sum(sums) / 10], abs=1e-5)


@pytest.mark.parametrize(
    "split",
    [
        nightly("micro_batch_size=8"),
        nightly("micro_batch_size=4"),
        "micro_batch_size=2",
        slow("launch.processes=2"),
    ],
)
def test_micro_batches_with_uneven_masks_give_the_same_step(train, split):
    texts = ["x"] * 60 + ["a much longer document, with no end for several rows " * 2] * 2
    Path("uneven.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts * 3))
    run = train(f"data.files=uneven.jsonl data.mask_eos=true train.steps=5 {split}")
    assert_follows(run, replay(run))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        "schedule=linear",
        "schedule=constant",
        "schedule=wsd optimizer.cooldown_steps=3",
        "warmup_steps=0",
        "warmup_steps=20",
        "decay_steps=6",
    ],
)
def test_megatron_follows_cores_schedule(train, settings):
    run = train(f"optimizer.{settings} eval.steps=0 checkpoint.enabled=false")
    schedule = Schedule.of(load_experiment(run.folder / "experiment.yaml"))
    assert run.column("lr") == pytest.approx([schedule(step) for step in range(1, 11)], rel=1e-9)


def test_megatron_reads_our_token_files(primus):
    Path("a.jsonl").write_text('{"text": "ab"}\n' + json.dumps({"text": "long " * 60_000}))
    dataset = IndexedDataset(
        primus("data prepare data.cache=. data.files=a.jsonl --json").json()[0]["prefix"]
    )
    assert dataset[0].tolist() == [97, 98, 256]
    assert dataset.document_indices.tolist() == [0, 1, len(dataset)]
    assert np.concatenate(dataset[1:]).tolist() == [*b"long " * 60_000, 256]


def write_with_megatron(documents):
    builder = IndexedDatasetBuilder("corpus.bin", np.int32)
    for document in documents:
        builder.add_document(torch.tensor(document), [len(document)])
    builder.finalize("corpus.idx")


def test_files_from_megatrons_tools_train_as_their_text_does(train):
    texts = [f"Document number {number}." for number in range(40)]
    write_with_megatron([[*text.encode(), 256] for text in texts])
    Path("corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    assert train("data_path=corpus").column("loss") == train("data.files=corpus.jsonl").column("loss")


def test_a_token_outside_the_vocabulary_is_named(train):
    write_with_megatron([[5000] * 400])
    assert "corpus.bin holds the token 5000" in train("data.files=corpus.bin", code=2).err
