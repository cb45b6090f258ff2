"""No kill and no failed write costs the last complete checkpoint."""

import os
import random
import resource
import signal
import threading
import time

import pytest
from harness.tiers import nightly, slow

from primus_core import read_events
from primus_core.checkpoint.store import complete_checkpoints

pytestmark = pytest.mark.e2e


def when_saved(folder, step, act):
    """Calls `act` with the newest rank's pid, once the run has a checkpoint past `step`."""

    def watch():
        deadline = time.monotonic() + 300
        while time.monotonic() < deadline:
            events = read_events(folder) if (folder / "events.jsonl").exists() else []
            if any(event["kind"] == "checkpoint" and event["step"] > step for event in events):
                return act([event["pid"] for event in events if event["kind"] == "rank_started"][-1])
            time.sleep(0.01)
        return None

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    return thread


@pytest.mark.nightly
@pytest.mark.parametrize("settings", ["", "async_save=true launch.processes=2"])
def test_a_run_killed_again_and_again_ends_as_the_unbroken_one(train, workdir, settings):
    settings += " train.steps=60 eval.steps=1"
    whole = train(settings)
    chance, saved = random.Random(0), 0

    def kill(pid):
        time.sleep(chance.uniform(0, 0.4))  # saving takes most of a step's time, so most kills land in one
        os.kill(pid, signal.SIGKILL)

    for _ in range(4):
        watcher = when_saved(workdir / "killed", saved, kill)
        train(f"{settings} checkpoint.every=1 checkpoint.keep=1", output="killed", code=1)
        watcher.join()
        assert complete_checkpoints(workdir / "killed")[-1].step > saved
        saved = complete_checkpoints(workdir / "killed")[-1].step
    ended = train(settings, output="killed")
    assert ended.column("loss") == whole.column("loss")[saved:]


@pytest.mark.parametrize("settings", [slow(""), nightly("async_save=true")])
def test_a_write_that_fails_ends_the_run_and_keeps_the_checkpoint_before(train, workdir, settings):
    def run_out_of_room(pid):
        # Room for the logs, and not for the tensors.
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (300_000, 300_000))

    settings += " model.vocab_size=2000 checkpoint.every=2 checkpoint.keep=1"
    watcher = when_saved(workdir / "full", 0, run_out_of_room)
    failed = train(f"{settings} train.steps=100", output="full", code=1)
    watcher.join()
    assert "a checkpoint could not be written" in failed.err
    last = complete_checkpoints(workdir / "full")[-1].step
    assert train(f"{settings} train.steps={last + 1}", output="full").column("step") == [last + 1]


@pytest.mark.slow
def test_saving_in_the_background_stores_the_step_that_it_names(train):
    whole = train("async_save=true checkpoint.every=3 checkpoint.keep=0 launch.processes=2", output="whole")
    assert whole.column("step", "checkpoint") == [3, 6, 9, 10]
    resumed = train("checkpoint.from=whole checkpoint.step=6 launch.processes=2")
    assert resumed.column("loss") == whole.column("loss")[6:]
