"""MLflow in a local store, and Weights & Biases offline."""

import json
import os
from pathlib import Path

import pytest

pytestmark = [pytest.mark.e2e, pytest.mark.nightly]


def test_one_mlflow_run_holds_every_attempt_of_a_folder_that_has_moved(train, workdir, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    store = f"sqlite:///{workdir}/store.db"
    settings = f"log.mlflow=trial env.MLFLOW_TRACKING_URI={store} env.MY_TOKEN=s3cret eval.sets.more=more.txt"
    Path("more.txt").write_text("Each set has a curve of its own.")
    first = train(f"{settings} train.steps=2", output="first").column("loss")
    Path("first").rename("moved")
    resumed = train(f"{settings} train.steps=4", output="moved")
    assert "MLFLOW_TRACKING_URI" not in os.environ

    import mlflow

    client = mlflow.MlflowClient(store)
    (run,) = client.search_runs([client.get_experiment_by_name("trial").experiment_id])
    history = sorted(
        (each.step, each.value) for each in client.get_metric_history(run.info.run_id, "train/loss")
    )
    assert history == list(enumerate(first + resumed.column("loss"), 1))
    assert (run.info.run_name, run.info.status) == ("first", "FINISHED")
    assert run.data.metrics["eval/more/loss"] == resumed.column("more/loss", "eval")[-1]
    assert (run.data.params["train.steps"], run.data.tags["train.steps"]) == ("2", "4")
    assert b"s3cret" not in Path("store.db").read_bytes()
    assert "so a new run starts" in train(f"{settings} log.mlflow=other train.steps=5", output="moved").out


def test_the_wandb_id_and_name_survive_a_resume_and_a_move(train, monkeypatch):
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(name, value)
    train("log.wandb=trial log.name=baseline train.steps=1", output="first")
    Path("first").rename("moved")
    train("log.wandb=trial train.steps=2", output="moved")
    known = json.loads(Path("moved/trackers.json").read_text())["wandb"]
    attempts = list(Path("moved").glob("wandb/offline-run-*/*.wandb"))
    assert [each.name for each in attempts] == [f"run-{known['id']}.wandb"] * 2
    assert all(b"baseline" in each.read_bytes() for each in attempts)
