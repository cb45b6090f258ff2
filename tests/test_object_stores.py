"""Data at s3://, gs:// and hf:// URLs, against servers on loopback."""

import itertools
import json
import os
import shlex
import shutil
import threading
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from harness.stores import SECRET, every, folders, s3  # noqa: F401
from harness.tiers import each_backend, nightly, slow

from primus_core import ConfigError, load_experiment
from primus_core.checkpoint.comparison import identified_sources
from primus_core.data import remote
from primus_core.data.downloads import Downloads
from primus_core.data.indexed import write_tokens
from primus_core.data.prepare import prepared_batches
from primus_core.errors import PrimusError

# ruff: noqa: F811
SHARD_BYTES = 4000


@pytest.fixture(autouse=True)
def corpus(workdir):
    random = np.random.default_rng(0)
    for number in range(4):
        block = random.integers(256, size=SHARD_BYTES // 2), np.full(100, 20), np.ones(100, np.bool_)
        write_tokens(f"tokens/{number}", [block], 300)
    Path("text/more é").mkdir(parents=True), Path("text/.git").mkdir()
    texts = [f"record {number} " * 9 for number in range(9)]
    Path("text/a.jsonl").write_text("\n".join(json.dumps({"text": each}) for each in texts))
    pyarrow.parquet.write_table(pyarrow.table({"text": texts[::-1]}), "text/more é/b.parquet")
    for name in ("README.md", "test.jsonl", ".git/c.txt"):
        Path("text", name).write_text("not data")


def opened(files, settings=""):
    settings = f"data.seq_length=16 data.held_out=0.1 data.document_masking=true {settings}"
    experiment = load_experiment(None, [f"data.files={files}", *shlex.split(settings)])
    sources, identity = identified_sources(experiment)
    return experiment, prepared_batches(sources, experiment), identity


def seen(files, settings=""):
    _, batches, identity = opened(files, settings)
    made = batches.train(range(6)), batches.eval(range(2))
    return identity.mix, [np.stack([each.tokens, each.segments]).tolist() for each in made]


def held_bytes(folder):
    return sum(each.stat().st_size for each in Path(folder).iterdir())


@pytest.mark.parametrize(
    "entry",
    [
        "text",
        *map(slow, ["tokens/*.bin", "tokens/1"]),
        *map(nightly, ["tokens/", "tokens/1.bin", "text/**/*.parquet"]),
    ],
)
def test_a_url_gives_the_rows_and_the_identity_of_the_same_files_here(s3, entry):
    s3.put("text"), s3.put("tokens")
    assert seen(f"s3://corpus/{entry}") == seen(entry, "data.cache=other")


@pytest.mark.slow
@pytest.mark.parametrize("root", ["gs://corpus", "hf://datasets/org/corpus", "hf://datasets/org/corpus@main"])
def test_google_cloud_storage_and_the_hub(folders, root):
    for entry in ("text", "text/a.jsonl", "tokens/[12].bin"):
        assert seen(f"{root}/{entry}") == seen(entry, "data.cache=other")
    with pytest.raises(ConfigError, match="no data file matches"):
        seen(f"{root}/txet")


@pytest.mark.e2e
@each_backend(megatron=slow, titan=nightly, maxtext=nightly)
def test_a_run_from_a_store_that_drops_connections_equals_the_run_from_files(s3, train, backend):
    s3.put("text"), s3.put("tokens")
    mix = "data.files='[{{path: {0}tokens, weight: 3}}, {{path: {0}text, weight: 1}}]' data.held_out=0.1 train.steps=6"
    here = train(f"{mix.format('')} checkpoint.every=3 checkpoint.keep=0", backend=backend, output="here")
    # Only the experiment file has the credentials, and the cache has room for one shard in four.
    account = " ".join(
        f"env.{name}={os.environ.pop(name)}" for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    )
    small = f"data.download_cache=copies data.download_cache_gib={1.5 * SHARD_BYTES / 2**30:.12f}"
    there = f"{mix.format('s3://corpus/')} data.cache=s3://corpus/cache {small} {account}"
    s3.faults = every(7, "drop", "cut", 500)
    assert train(there, backend=backend, output="there").column("loss") == here.column("loss")
    assert s3.failed > 10
    assert SHARD_BYTES in [each.stat().st_size for each in Path("copies").glob("*.primus-shard")]
    assert held_bytes("copies") <= 1.5 * SHARD_BYTES
    assert not [
        each for each in Path("there").rglob("*") if each.is_file() and SECRET.encode() in each.read_bytes()
    ]
    # The data moves to the store in the middle of a run.
    shutil.rmtree(max(each for each in Path("here/checkpoints").iterdir() if each.is_dir()))
    losses = here.column("loss")
    assert train(there, backend=backend, output="here").column("loss") == losses[3:]


@pytest.mark.slow
def test_parts_download_each_file_once_and_share_a_cache_in_the_store(s3, primus, monkeypatch):
    s3.put("text")
    command = "data prepare data.files=s3://corpus/text data.cache=s3://corpus/cache --json"
    for part in range(2):
        monkeypatch.setenv("PRIMUS_CACHE", f"node{part}")
        assert [each["tokenized"] for each in primus(f"{command} --part {part}/2").json()] == [True]
    monkeypatch.setenv("PRIMUS_CACHE", "node2")
    assert primus(command).json()[0]["status"] == "cached"
    assert seen("s3://corpus/text", "data.cache=s3://corpus/cache") == seen("text", "data.cache=other")
    assert len(s3.downloads(".jsonl")) == len(s3.downloads(".parquet")) == 1
    assert not list(Path().glob("node*/**/*.bin"))


@pytest.mark.slow
def test_copies_stay_within_the_limit_and_save_their_requests(s3):
    s3.put("tokens")
    Path("copies").mkdir(), Path("copies/mine.txt").touch()
    for files, copied in (("[01].bin", 2), ("[123].bin", 2), ("3.bin", 1)):
        settings = f"data.download_cache=copies data.download_cache_gib={2.5 * SHARD_BYTES / 2**30:.12f}"
        experiment, batches, _ = opened(
            f"s3://corpus/tokens/{files}", f"{settings} data.document_masking=false"
        )
        Downloads(experiment.data).fill(batches.remote_files(), threading.Event())
        assert held_bytes("copies") == 2 * SHARD_BYTES
        s3.requests.clear()
        assert np.array_equal(
            batches.train(range(9)).tokens, opened(f"tokens/{files}")[1].train(range(9)).tokens
        )
        assert len({each[1] for each in s3.downloads(".bin")}) == len(batches.remote_files()) - copied
    assert Path("copies/mine.txt").exists()


def test_rows_that_were_read_ahead_need_no_further_request(s3):
    s3.put("tokens")
    batches = opened("s3://corpus/tokens/0", "data.document_masking=false")[1]
    s3.requests.clear()
    batches.read_ahead(range(4))
    batches._ahead._pool.shutdown()
    assert len(s3.downloads(".bin")) == 4
    assert np.array_equal(batches.train(range(4)).tokens, opened("tokens/0")[1].train(range(4)).tokens)
    assert len(s3.downloads(".bin")) == 4


@pytest.mark.parametrize("read_before", [True, False])
def test_a_shard_that_is_replaced_during_a_run_stops_it(s3, read_before):
    s3.put("tokens")
    batches = opened("s3://corpus/tokens/0")[1]
    if not read_before:
        remote._opened.cache_clear()
    s3.store.put_file("tokens/1.bin", "corpus/tokens/0.bin")
    with pytest.raises(ConfigError, match=r"s3://corpus/tokens/0\.bin was replaced"):
        batches.train([0])


def test_an_outage_is_waited_out_and_no_message_has_the_secret(s3, monkeypatch, capsys):
    s3.put("tokens")
    (file,) = remote.list_files("s3://corpus/tokens/0.bin")
    file.read(0, 1)
    s3.faults = iter([500])
    assert file.read(2, 8) == Path("tokens/0.bin").read_bytes()[2:10]
    monkeypatch.setattr(remote, "PATIENCE", 0)
    s3.faults = itertools.repeat(500)
    with pytest.raises(PrimusError, match="Gave up after") as failed:
        file.read(0, 1)
    said = f"{capsys.readouterr().err}{failed.value}"
    assert said.count("signed with ${AWS_SECRET_ACCESS_KEY}") == 2
    assert SECRET not in said


@pytest.mark.slow
def test_conversations_evaluation_sets_and_phases_at_urls(s3, primus):
    Path("chats").mkdir()
    for name in "abc":
        records = (json.dumps({"prompt": f"{name} {number}", "completion": "yes"}) for number in range(9))
        Path(f"chats/{name}.jsonl").write_text("\n".join(records))
    s3.put("chats")
    Path("job.yaml").write_text(
        "train: {task: sft}\ndata: {files: '${ROOT}chats/[ab].jsonl'}\neval: {sets: {b: '${ROOT}chats/b.jsonl'}}\n"
        "phases: [{after_steps: 2, data: {files: '${ROOT}chats/c.jsonl'}}]"
    )

    def prepared(root):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("ROOT", root)
            found = primus("data prepare job.yaml --json").json()
        return [(each["prefix"], each["status"]) for each in found]

    there = prepared("s3://corpus/")
    assert [status for _, status in there] == ["tokenized"] * 3
    assert prepared("./") == [(prefix, "cached") for prefix, _ in there]


@pytest.mark.slow
def test_without_credentials_the_advice_reads_a_public_bucket(s3, cli):
    s3.store.put_file("text/a.jsonl", "corpus/a.jsonl", ACL="public-read")
    cli.env = {name: value for name, value in cli.env.items() if "_KEY" not in name}
    assert cli.env["AWS_EC2_METADATA_DISABLED"] == "true"
    refused = cli("data prepare data.files=s3://corpus/a.jsonl")
    refused.ends(2)
    assert "set FSSPEC_S3_ANON=1" in refused.err
    cli("data prepare data.files=s3://corpus/a.jsonl env.FSSPEC_S3_ANON=1").ends()


def test_mistakes_name_the_url(s3, primus):
    Path("text/a.jsonl").write_text("{"), Path("tokens/0.idx").unlink()
    s3.put("text"), s3.put("tokens")
    for files, message in {
        "corpus/text": "s3://corpus/text/a.jsonl:1: expected one JSON object",
        "corpus/txet": "no data file matches s3://corpus/txet",
        "corpus/tokens/*.bin": "s3://corpus/tokens/0.idx is missing",
        "nowhere/text": "cannot list s3://nowhere/text: The specified bucket does not exist",
    }.items():
        result = primus(f"data prepare data.files=s3://{files}")
        assert (result.code, message in result.err) == (2, True), result.err
    s3.faults = itertools.repeat(403)
    assert "set FSSPEC_S3_ANON=1" in primus("data prepare data.files=s3://corpus/text").err


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (f"data.files=s3://id:{SECRET}/x@corpus/a", "give credentials as environment variables"),
        (f"data.files=s3://corpus/a?X-Amz-Signature={SECRET}", "give credentials as environment variables"),
        (f"data.files=https://id:{SECRET}@localhost/a", "cannot read https:// URLs"),
        ("output=s3://corpus/run", "this takes a path, and no URL"),
        ("data.cache=hf://datasets/org/corpus", "Name a folder, s3:// or gs://"),
    ],
)
def test_urls_that_are_refused(primus, setting, message):
    result = primus(["config", "check", setting])
    assert (result.code, message in result.err, SECRET in result.err) == (2, True, False)
