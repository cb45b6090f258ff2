"""Data in many files: tokenized shard by shard, and opened without reading it."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from primus_core import ConfigError, load_experiment
from primus_core.checkpoint.comparison import identified_sources
from primus_core.data import indexed, text_shards
from primus_core.data.local import LocalFile
from primus_core.data.prepare import prepared_batches

CORPUS = "data.files=corpus data.cache=cache data.seq_length=8 data.held_out=0.1"


def write_corpus(numbers, name="{:03}.jsonl", records=5):
    Path("corpus").mkdir(exist_ok=True)
    for number in numbers:
        lines = (json.dumps({"text": f"file {number}, record {each}"}) for each in range(records))
        Path("corpus", name.format(number)).write_text("\n".join(lines))


def batches(settings):
    experiment = load_experiment(None, shlex.split(settings))
    return prepared_batches(identified_sources(experiment)[0], experiment)


def rows(made):
    return [
        np.stack([batch.tokens, batch.targets, batch.positions]).tolist()
        for batch in (made.train(range(made.train_rows)), made.eval(range(20)))
    ]


def prepared(primus, more=""):
    (found,) = primus(f"data prepare --json {CORPUS} {more}").json()
    return len(found["shards"]), found["tokenized_shards"]


@pytest.mark.parametrize("masking", ["false", "true"])
def test_shards_give_the_rows_of_one_file_with_the_same_records(workdir, masking):
    write_corpus(range(4))
    Path("corpus/001b.jsonl").write_text('{"text": " "}')
    Path("whole.jsonl").write_text("\n".join(each.read_text() for each in sorted(Path("corpus").iterdir())))
    sharded, whole = (
        batches(f"{CORPUS} data.files={files} data.document_masking={masking}")
        for files in ("corpus", "whole.jsonl")
    )
    assert rows(sharded) == rows(whole)
    assert sharded.notes == ["of 21 records, 1 dropped: empty (first: corpus/001b.jsonl:1)"]


def test_a_new_or_changed_file_is_tokenized_alone(primus):
    write_corpus([0, 2, 4])
    assert [prepared(primus), prepared(primus)] == [(3, 3), (3, 0)]
    write_corpus([1])
    assert prepared(primus) == (4, 1)
    write_corpus([2], records=6)
    assert "4 shards in cache/v1, 1 of them new" in primus(f"data prepare {CORPUS}").out


def test_small_documents_share_shards_and_a_new_one_changes_only_its_own(primus, monkeypatch):
    monkeypatch.setattr(text_shards, "_MEAN_GROUP", 16)
    write_corpus(range(0, 200, 2), "{:03}.txt")
    shards, _ = prepared(primus)
    write_corpus([51], "{:03}.txt")
    assert 2 < shards < 20
    assert prepared(primus) == (shards, 1)


def test_a_prepare_that_stopped_goes_on_and_clears_what_a_killed_one_left(primus):
    write_corpus(range(4))
    Path("corpus/002.jsonl").write_text("{")
    assert "corpus/002.jsonl:1" in primus(f"data prepare {CORPUS}").err
    write_corpus([2])
    assert prepared(primus) == (4, 2)
    done = next(Path("cache/v1").glob("*.json"))
    done.unlink(), done.with_suffix(".lock").touch()
    (draft := done.with_name(f".{done.stem}.bin.0123")).touch()
    assert prepared(primus) == (4, 1)
    assert not draft.exists()


@pytest.mark.nightly
def test_commands_that_start_together_share_the_work_and_outlive_one_that_is_killed(primus, cli):
    write_corpus(range(12), records=40_000)
    killed, *others = (cli(f"data prepare --json {CORPUS}") for _ in range(3))
    killed.until(lambda: "Tokenizing" in killed.err and list(Path("cache").glob("v1/*.json")))
    killed.process.kill()
    for each in others:
        each.ends()
    assert sum(json.loads(each.out)[0]["tokenized_shards"] for each in others) <= 12
    assert prepared(primus) == (12, 0)
    assert not list(Path("cache/v1").glob(".*"))


def test_an_entry_that_a_release_cached_whole_is_used_as_it_is(primus, monkeypatch):
    write_corpus(range(3))
    with monkeypatch.context() as patch:
        patch.setattr("primus_core.data.sources.groups_of", lambda entry, conversations: [entry.texts])
        (found,) = primus(f"data prepare --json {CORPUS}").json()
    assert Path(found["prefix"]).name == "5b67bde2ed774adb0cbf6f7da94f5224"  # as 0.2.0 names it
    assert prepared(primus) == (1, 0)


def test_parts_cover_every_shard_once_and_read_no_other(primus):
    write_corpus(range(7))
    Path("corpus/001.jsonl").rename("aside")
    Path("corpus/001.jsonl").symlink_to("nowhere")
    made = [primus(f"data prepare --json {CORPUS} --part {part}/3").json() for part in (0, 2)]
    Path("aside").replace("corpus/001.jsonl")
    made.append(primus(f"data prepare --json {CORPUS} --part 1/3").json())
    assert [[each["tokenized"] for each in part] for part in made] == [[True] * 3, [True] * 2, [True] * 2]
    assert prepared(primus) == (7, 0)


@pytest.mark.parametrize("flag", ["--part 3/3", "--part 1", "--part /4", "--array 0", "--dry-run"])
def test_a_wrong_part_is_refused(primus, flag):
    write_corpus([0])
    result = primus(f"data prepare {CORPUS} {flag}")
    assert (result.code, flag.split()[0] in result.err) == (2, True)


@pytest.mark.slow
def test_the_tasks_of_a_slurm_array_prepare_everything(primus, cli):
    write_corpus(range(5))
    Path("sbatch").write_text(
        '#!/bin/sh\necho "$@" > asked\nfor script; do :; done\necho 7\n'
        'for task in 0 1; do SLURM_ARRAY_TASK_ID=$task sh "$script" >> log || exit 1; done\n'
    )
    Path("sbatch").chmod(0o755)
    settings = "launch.processes=8 launch.nodes=4 launch.slurm.cpus=16 output=run"
    command = cli(f"data prepare {CORPUS} {settings} --array 2", PATH=f"{Path.cwd()}:{os.environ['PATH']}")
    command.ends()
    assert "Submitted job 7. Its output goes to run/logs/slurm-7_*.log" in command.out
    asked = Path("asked").read_text()
    assert {"--array=0-1", "--nodes=1", "--cpus-per-task=16"} <= set(asked.split())
    assert "gpus" not in asked
    assert prepared(primus) == (5, 0)


def write_numbers(prefix, first, count):
    indexed.write_tokens(
        prefix, [(np.arange(first, first + count), np.array([count]), np.array([True]))], 9000
    )


def test_token_files_that_share_a_weight_are_one_source(workdir):
    for number in range(3):
        write_numbers(f"web/{number}", 100 * number, 100)
    write_numbers("whole", 0, 300), write_numbers("code", 1000, 100)
    mix = "model.vocab_size=9000 data.files='[{{path: {}, weight: 3}}, {{path: code, weight: 1}}]'"
    assert rows(batches(f"{CORPUS} {mix.format('web')}")) == rows(batches(f"{CORPUS} {mix.format('whole')}"))


def test_more_shards_than_open_files_and_one_that_changes_meanwhile(workdir):
    write_numbers("first", 0, 9)
    Path("corpus").mkdir()
    for number in range(300):
        for part in (".bin", ".idx"):
            Path(f"corpus/{number:03}{part}").write_bytes(Path("first" + part).read_bytes())
    before = len(list(Path("/proc/self/fd").iterdir()))
    made = batches(f"{CORPUS} data.held_out=0 eval.steps=0")
    assert made.train(range(300)).tokens.tolist() == [list(range(8))] * 300
    assert len(list(Path("/proc/self/fd").iterdir())) < before + 150
    write_numbers("corpus/000", 5, 9)
    with pytest.raises(ConfigError, match=r"corpus/000\.bin was changed"):
        made.train(range(300))


@pytest.mark.parametrize("skew", [0, 8])
def test_documents_are_found_in_a_few_reads_of_a_large_index(workdir, skew):
    random = np.random.default_rng(0)
    lengths = (random.integers(0, 20, 400_000) * np.linspace(0, 1, 400_000) ** skew).astype(np.int64)
    ends = np.append(random.random(len(lengths) - 1) < 0.7, True)
    indexed.write_tokens("a", [(np.zeros(lengths.sum()), lengths, ends)], 9)
    starts = np.unique([0, *lengths.cumsum()[ends]])
    header, index, reads = indexed.local_header("a"), LocalFile("a.idx"), []

    def read(start, size):
        reads.append(size)
        return index.read(start, size)

    for start in [0, header.tokens - 100, *random.integers(header.tokens - 100, size=200).tolist()]:
        found = indexed.document_starts(header, read, start, start + 100)
        assert found.tolist() == starts[(starts >= start) & (starts < start + 100)].tolist()
    assert len(reads) / 202 < (10 if skew else 2.2)


@pytest.mark.nightly
def test_a_trillion_tokens_give_their_first_batch_within_30_s_and_2_gib(workdir):
    script = Path(__file__).parents[3] / "benchmarks" / "large_corpus.py"
    lines = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
    results = [json.loads(line) for line in lines.splitlines()]
    assert [each["tokens"] for each in results] == [10**12] * 4
    assert max(each["mib"] for each in results) < 2048, lines
    # Sparse files leave no disk to wait for, so the clock runs ahead of the CPU time only beside other tests.
    assert max(min(each["seconds"], each["cpu_seconds"]) for each in results) < 30, lines
