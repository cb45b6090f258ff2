"""Files of a Hugging Face id, through the real client."""

import shutil
from pathlib import Path

import pytest

from primus_core import ConfigError
from primus_core.model.hub import at_commit, fetch, fetch_json, fetch_weights


def push(hub, text, branch="main"):
    Path("repository").mkdir(exist_ok=True)
    for name in ("config.json", "model.safetensors"):
        Path("repository", name).write_text(f'{{"version": "{text}"}}')
    return hub.push("repository", branch)


def test_a_commit_made_after_the_config_was_cached_is_not_mixed_in(hub):
    first = push(hub, "old")
    fetch("org/model", "config.json")
    push(hub, "new")
    hub.new_process()
    folder = fetch_weights("org/model")
    assert ["old" in path.read_text() for path in folder.iterdir()] == [True, True]
    assert at_commit("org/model") == f"org/model@{first}"


def test_a_revision_is_a_branch_or_a_commit(hub):
    old, other = push(hub, "old"), push(hub, "other", "refs-2")
    push(hub, "new")
    assert fetch_json(f"org/model@{old}", "config.json") == {"version": "old"}
    assert fetch_json("org/model@refs-2", "config.json") == {"version": "other"}
    assert at_commit("org/model@refs-2") == f"org/model@{other}"
    with pytest.raises(ConfigError, match="has no branch, tag or commit v9"):
        fetch("org/model@v9", "config.json")


def test_a_copied_cache_serves_with_no_network(hub, capsys):
    push(hub, "old")
    folder = fetch_weights("org/model")
    shutil.rmtree(folder.parents[1] / ".no_exist", ignore_errors=True)
    hub.stop()
    hub.new_process()
    assert fetch_weights("org/model") == folder
    assert fetch("org/model", "chat_template.jinja", required=False) is None
    assert "the cache has no chat_template.jinja" in capsys.readouterr().err
    with pytest.raises(ConfigError, match=r"tokenizer\.json could not be downloaded"):
        fetch("org/model", "tokenizer.json")
