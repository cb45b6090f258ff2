"""Events and checkpoint marks."""

import json

import pytest

from primus_core import ConfigError, load_experiment, read_events
from primus_core.checkpoint.store import Checkpoint, complete_checkpoints, mark_complete, remove_old
from primus_core.events import append_event
from primus_core.launch.start import find_start


def test_a_torn_line_costs_only_itself(tmp_path):
    append_event(tmp_path, "step", step=1)
    with (tmp_path / "events.jsonl").open("a") as stream:
        stream.write('{"schema": 1, "kind": "st')
    assert len(read_events(tmp_path)) == 1
    append_event(tmp_path, "step", step=2, loss=float("nan"))
    assert [event["step"] for event in read_events(tmp_path)] == [1, 2]
    assert "NaN" not in (tmp_path / "events.jsonl").read_text()


def save(run, step, keep=0, complete=True):
    path = run / "checkpoints" / f"step-{step}"
    path.mkdir(parents=True)
    if complete:
        checkpoint = Checkpoint(path, step, 16 * step)
        mark_complete(checkpoint, {"identity": {"run": "one"}, "experiment": load_experiment().to_dict()})
        remove_old(checkpoint, keep)
    return path


def test_only_complete_checkpoints_count_toward_keep(tmp_path):
    for step, complete in [(1, True), (2, True), (9, False), (10, True)]:
        save(tmp_path, step, keep=2, complete=complete)
    assert [each.step for each in complete_checkpoints(tmp_path)] == [2, 10]


def test_fine_tuning_has_defaults_of_its_own(workdir):
    def optimizer(*settings):
        found = load_experiment(
            None, ["data.files=chats.jsonl", "model=smollm2_135M", "model.init=portable", *settings]
        ).optimizer
        return found.lr, found.weight_decay

    assert optimizer() == (3e-4, 0.1)
    assert optimizer("train.task=sft") == (1e-5, 0)
    assert optimizer("train.task=sft", "lora.rank=4") == (3e-4, 0)
    assert optimizer("train.task=sft", "optimizer.lr=1e-4", "optimizer.weight_decay=0.1") == (1e-4, 0.1)


def test_going_back_in_place_is_refused(tmp_path):
    save(tmp_path, 1), save(tmp_path, 2)
    with pytest.raises(ConfigError, match="would overwrite the later checkpoints"):
        find_start(load_experiment(None, ["checkpoint.step=1"]), tmp_path)


def test_a_newer_format_is_refused_and_not_passed_over(tmp_path):
    (save(tmp_path, 1) / "primus.json").write_text(json.dumps({"version": 3}))
    with pytest.raises(ConfigError, match="newer Primus"):
        complete_checkpoints(tmp_path)
