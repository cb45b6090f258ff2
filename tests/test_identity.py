"""Resuming, branching and starting a new stage, on each real engine."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from harness.tiers import nightly, slow

from primus_core.backend import Plan
from primus_core.checkpoint.store import complete_checkpoints, read_record
from primus_core.data.tokenizer import write_byte_tokenizer
from primus_core.worker.run import Run

pytestmark = pytest.mark.e2e

OTHERS = [slow("titan"), nightly("maxtext")]
every_backend = pytest.mark.parametrize("backend", ["megatron", *OTHERS])

FILE = """
data: {seq_length: 16, held_out: 0}
train: {global_batch_size: 4, precision: fp32}
optimizer: {lr: 1e-2, warmup_steps: 1, schedule: constant}
eval: {steps: 0}
launch: {device: cpu}
"""


def llama(folder, seed=0):
    torch.manual_seed(seed)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape, vocab_size=264)).save_pretrained(folder)
    write_byte_tokenizer(Path(folder))


def text(name, rows):
    """With the end of the text, exactly this many rows, each of which starts with its own number."""
    Path(name).write_text("".join(f"{name[0]}{row:03}".ljust(16, ".") for row in range(rows)))


def chats(name, count):
    lines = [json.dumps({"prompt": f"{name[0]}{number}", "completion": "ok"}) for number in range(count)]
    Path(name).write_text("\n".join(lines))


def trained_rows(result):
    run = Run(Plan.model_validate(result.events("run_started")[0]["plan"]), 0, 1, None)
    batches = [batch for step in result.column("step") for batch in run.train_batches(step, 0)]
    return [bytes(list(row[:4])).decode() for batch in batches for row in batch.tokens]


@pytest.fixture
def go(train, request):
    Path("file.yaml").write_text(FILE)
    llama("base")
    backend = getattr(request.node, "callspec", None) and request.node.callspec.params.get("backend")

    def run(settings, output="run", code=0, backend=backend or "megatron", file="file.yaml"):
        return train(settings, output=output, code=code, backend=backend, file=file)

    return run


@every_backend
def test_a_folder_belongs_to_one_experiment(go, backend):
    Path("data").mkdir()
    text("a.txt", 12), text("b.txt", 12), chats("chats.jsonl", 8), llama("other", seed=1)
    shutil.copy("a.txt", "data")
    shutil.copytree("base", "words")
    for file in Path("words").glob("tokenizer*"):
        file.write_text(file.read_text().replace("endoftext", "end"))
    same = "model.from=base data.files=data train.steps=2"
    go(same)
    stored = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}

    def refusal(change=""):
        return go(f"{same} train.steps=3 {change}", code=2).err

    assert "model.from base -> other" in refusal("model.from=other")
    assert "data.tokenizer base -> words" in refusal("data.tokenizer=words")
    assert '"pretrain" -> "sft"' in refusal("train.task=sft data.files=chats.jsonl")
    assert "data.seq_length 16 -> 8" in refusal("data.seq_length=8")
    assert "data.held_out" in refusal("data.held_out=0.2")
    assert "model.rope_theta" in refusal("model.rope_theta=500")
    for expected in ("train.seed 1234 -> 7", "checkpoint.from: run ", "model.from: run "):
        assert expected in refusal("train.seed=7")
    shutil.copy("b.txt", "data")
    assert "data has other content" in refusal()
    Path("data/b.txt").replace("data/a.txt")
    assert "data has other content" in refusal()
    shutil.move("base", "moved"), llama("base", seed=2)
    assert "base now has other content" in refusal("data.files=a.txt")

    moved = "model.from=moved data.files=a.txt train.steps=2"
    assert "completed earlier" in go(moved).out
    assert (
        "nothing is left to train with these changes (optimizer.lr"
        in go(f"{moved} optimizer.lr=1", code=2).err
    )
    assert "nothing is left to train" in go(f"{moved} checkpoint.from=run", output="branch", code=2).err
    assert (
        "A branch keeps" in go(f"{moved} model.from=other checkpoint.from=run", output="branch", code=2).err
    )
    assert {path: path.read_bytes() for path in stored} == stored
    assert go(f"{moved} train.steps=3").column("step") == [3]


@every_backend
def test_an_epoch_is_each_row_once_whatever_the_batch_size(go, backend):
    text("a.txt", 29), text("b.txt", 11)
    data = "model.from=base data.files=[a.txt,b.txt]"
    first = trained_rows(go(f"{data} train.steps=4"))
    second = go(f"{data} train.epochs=1 train.global_batch_size=8")
    assert second.column("step") == [5, 6, 7]
    assert len(set(first + trained_rows(second))) == 40
    assert "(1.00 passes)" in second.out
    assert read_record(complete_checkpoints(second.folder)[-1].path)["tokens"] == 40 * 16
    assert "completed earlier" in go(f"{data} train.epochs=1 train.global_batch_size=8").out


@every_backend
def test_in_a_branch_each_source_goes_on_where_it_was(go, backend):
    text("a.txt", 26), text("b.txt", 14)
    mix = "model.from=base data.files=[{{path:\\ {},weight:\\ {}}},{{path:\\ {},weight:\\ 1}}]".format
    first = trained_rows(go(f"{mix('b.txt', 1, 'a.txt')} train.steps=5"))
    branch = f"{mix('a.txt', 4, 'b.txt')} checkpoint.from=run train.steps=10"
    second = trained_rows(go(branch, output="branch"))
    assert [row[0] for row in second].count("a") == 16
    assert len(set(first + second)) == 40
    assert "the mix b.txt 0.5, a.txt 0.5 -> a.txt 0.8, b.txt 0.2" in go(branch, code=2).err


def test_an_epoch_of_other_data_in_a_branch_is_a_whole_one(go):
    chats("first.jsonl", 16), chats("second.jsonl", 12)
    sft = "model.from=base train.task=sft data.seq_length=64 data.packing=false train.epochs=1"
    go(f"{sft} data.files=first.jsonl")
    branch = f"{sft} data.files=second.jsonl checkpoint.from=run"
    assert go(branch, output="branch").column("step") == [5, 6, 7]
    assert "completed earlier" in go(branch, output="branch").out
    elsewhere = go(f"{branch} checkpoint.from=branch/checkpoints/iter_0000007", output="branch", code=2)
    assert "it was not branched from" in elsewhere.err


@pytest.mark.parametrize("backend", OTHERS)
def test_a_new_stage_starts_from_a_runs_weights_on_any_engine(go, primus, backend):
    text("a.txt", 12), chats("chats.jsonl", 8)
    pretraining = "model=tiny model.num_layers=1 data.files=a.txt checkpoint.keep=1"
    go(f"{pretraining} train.steps=2", backend="megatron")
    assert primus("export run --to exported").code == 0
    sft = "train.task=sft data.files=chats.jsonl data.seq_length=64"
    whole = go(f"{sft} model.from=exported train.steps=2", output="whole")
    stage = go(f"{sft} model.from=run train.steps=1", output="stage")
    go(f"{pretraining} train.steps=3", backend="megatron")  # which removes the checkpoint that the stage took
    resumed = go(f"{sft} model.from=run train.steps=2", output="stage")
    assert [*stage.column("loss"), *resumed.column("loss")][-1:] == whole.column("loss")[-1:]
    shutil.rmtree("run")
    assert "completed earlier" in go(f"{sft} model.from=run train.steps=2", output="stage").out
    go(f"{pretraining} train.steps=1", backend="megatron")  # another run under that name
    for output in ("stage", "whole"):
        assert (
            "belongs to another experiment" in go(f"{sft} model.from=run train.steps=2", output, code=2).err
        )


@pytest.mark.slow
def test_a_runs_own_file_follows_its_folder(go, primus):
    text("a.txt", 12)
    go("model.from=base data.files=a.txt train.steps=1")
    go("model.from=run data.files=a.txt lora.rank=2 train.steps=1", output="lora")
    go("model.from=lora data.files=a.txt train.steps=1", output="stage")
    shutil.rmtree("run"), shutil.rmtree("lora"), shutil.move("stage", "moved")
    assert "Resuming from step 1 (moved/" in primus("train moved/experiment.yaml train.steps=2").out
    assert primus("export moved --to merged --merge").code == 0
    assert not Path("stage").exists()


@pytest.mark.slow
def test_a_branch_knows_its_parent_wherever_that_has_gone(go):
    text("a.txt", 12)
    same = "model.from=base data.files=a.txt checkpoint.every=1"
    go(f"{same} train.steps=2")
    assert "going back" in go(f"{same} train.steps=3 checkpoint.from=run checkpoint.step=1", code=2).err
    go(f"{same} train.steps=3 checkpoint.from=run", output="branch")
    shutil.copytree("branch/checkpoints/iter_0000003", "copy")
    go(f"{same} train.steps=4 checkpoint.keep=1")
    shutil.copytree("copy", "run/checkpoints/iter_0000003")  # another run's, under a name of this one
    go(f"{same} train.steps=5 checkpoint.keep=1")
    assert [each.step for each in complete_checkpoints(Path("run"))] == [3, 5]
    shutil.move("run", "moved")
    assert "completed earlier" in go(f"{same} train.steps=3 checkpoint.from=moved", output="branch").out
    go(f"{same} train.steps=1")
    for other in ("checkpoint.from=run", "checkpoint.from=moved checkpoint.step=5"):
        assert "not branched from" in go(f"{same} train.steps=3 {other}", output="branch", code=2).err


@pytest.mark.slow
def test_a_hub_branch_that_moved_changes_neither_a_resume_nor_a_merge(go, hub, primus):
    chats("chats.jsonl", 8), llama("newer", seed=1)
    commit = hub.push("base")
    lora = "model.from=org/model train.task=sft data.files=chats.jsonl data.seq_length=64 lora.rank=2"
    whole = go(f"{lora} train.steps=2", output="whole")
    assert primus("export whole --to expected --merge").code == 0
    go(f"{lora} train.steps=1")
    assert f"org/model@{commit}" in Path("run/experiment.yaml").read_text()
    newer = hub.push("newer")
    transformers.AutoConfig.from_pretrained("org/model")  # moves the cache's branch
    assert Path("hub/models--org--model/refs/main").read_text() == newer
    hub.new_process()
    assert f"-> org/model@{newer}" in go(f"{lora} model.from=org/model@{newer} train.steps=2", code=2).err
    assert go(f"{lora} train.steps=2").column("loss") == whole.column("loss")[1:]
    assert primus("export run --to merged --merge").code == 0
    assert Path("merged/model.safetensors").read_bytes() == Path("expected/model.safetensors").read_bytes()


@pytest.mark.parametrize("source", [slow("run"), nightly("adapter"), nightly("org/model")])
def test_a_new_stage_goes_on_training_an_adapter_on_its_base(go, primus, hub, source):
    chats("chats.jsonl", 16)
    sft = "train.task=sft data.files=chats.jsonl data.seq_length=64 data.held_out=0.25 eval.steps=1"
    first = go(f"{sft} model.from=base lora.rank=2 lora.alpha=8 lora.targets=q_proj train.steps=3")
    assert primus("export run --to adapter").code == 0
    hub.push("adapter")
    # A step at rate 0 changes nothing, so its evaluation is that of the weights as they were handed over.
    still = f"{sft} model.from={source} train.steps=1 optimizer.lr=0"
    assert go(still, output="stage").column("loss", "eval") == first.column("loss", "eval")[-1:] * 2
    assert go(f"{still} train.steps=2", output="stage").column("step") == [2]
    assert primus("export stage --to again").code == 0
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        assert Path("again", name).read_bytes() == Path("adapter", name).read_bytes()
    assert '"rank": 2' in go(f"{still} lora.rank=4", output="wider", code=2).err
    if source == "run":
        merged = go(f"{still} lora=null", output="whole").column("loss", "eval")
        assert merged == pytest.approx(first.column("loss", "eval")[-1:] * 2, abs=1e-5)


def test_an_adapter_is_never_merged_into_other_weights(go, primus):
    chats("chats.jsonl", 8)
    lora = "model.from=base train.task=sft data.files=chats.jsonl data.seq_length=64 lora.rank=2"
    go(f"{lora} train.steps=1")
    llama("base", seed=1)
    assert "base now holds other weights" in primus("export run --to merged --merge").err
    assert "base now has other content" in go(f"{lora} train.steps=2", code=2).err
    llama("base")
    assert primus("export run --to merged --merge").code == 0
