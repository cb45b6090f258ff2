"""`primus_core.train`."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import yaml
from harness.fixtures import SMALL

import primus_core
from primus_core import ConfigError, PrimusError, load_experiment, read_events

pytestmark = pytest.mark.e2e


def test_a_callback_that_raises_saves_and_stops_and_the_run_goes_on_from_a_dict(train):
    def stop(event):
        if event["kind"] == "step":
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        primus_core.train(
            "small.yaml", ["output=run", "train.steps=100000", "optimizer.decay_steps=10"], on_event=stop
        )
    before = read_events("run")
    (saved,) = [event["step"] for event in before if event["kind"] == "checkpoint"]

    seen, values = [], yaml.safe_load(SMALL) | {"output": Path("run"), "optimizer.decay_steps": np.int64(10)}
    with ThreadPoolExecutor() as thread:
        run = thread.submit(
            primus_core.train, values, {"train.steps": saved + 2}, on_event=seen.append
        ).result()
    assert before + seen == read_events(run)
    whole = train(f"optimizer.decay_steps=10 train.steps={saved + 2}")
    assert (run.step, run.loss) == (saved + 2, whole.column("loss")[-1])
    assert run.evaluation == {"loss": whole.column("loss", "eval")[-1]}
    assert run.checkpoint.name.endswith(str(run.step))
    assert primus_core.train(load_experiment(run.folder / "experiment.yaml")) == run


@pytest.mark.nightly
def test_a_failed_run_raises(train):
    with pytest.raises(PrimusError, match="diverged"):
        primus_core.train("small.yaml", {"optimizer": {"lr": 1e30}})


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"train": {"step": 3}}, "the experiment: train.step: unknown key. Did you mean train.steps?"),
        ({"train": {"steps": object()}}, "expected text, numbers"),
        ({"launch": {"mode": "slurm"}}, "Submit it with `primus train`"),
    ],
)
def test_mistakes(workdir, values, message):
    with pytest.raises(ConfigError, match=message):
        primus_core.train(values)
