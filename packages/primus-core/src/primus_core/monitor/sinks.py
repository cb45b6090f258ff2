"""TensorBoard, Weights & Biases and MLflow, fed by the same events as the console."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from primus_core.config.experiment import Experiment
from primus_core.errors import ConfigError
from primus_core.events import STEP_FIELDS, Event, append_event, layer_figures, metrics_of
from primus_core.extras import missing_extra
from primus_core.monitor.tracked import TrackedRun
from primus_core.plan import Plan
from primus_core.settings.dotted import flatten

type Sink = Callable[[Event], None]

# Unless the user says otherwise, neither library reports on its own use.
_NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}


def check_sinks(experiment: Experiment) -> None:
    log = experiment.log
    for name in ("tensorboard", "wandb", "mlflow"):
        if getattr(log, name) and (missing := missing_extra(name)):
            raise experiment.error(missing, f"log.{name}")
    if log.name and not (log.wandb or log.mlflow):
        raise experiment.error(
            "this names the run in log.wandb or log.mlflow, and neither is set", "log.name"
        )


def open_sinks(experiment: Experiment, plan: Plan, stack: ExitStack) -> list[Sink]:
    """`stack` closes them."""
    log, sinks = experiment.log, list[Sink]()
    if log.wandb or log.mlflow:
        # These run in the launcher, which the rest of `env` is not for.
        own = {
            name: value for name, value in experiment.env.items() if name.startswith(("WANDB_", "MLFLOW_"))
        }
        stack.enter_context(_environment(_NO_TELEMETRY | os.environ | own))
    if log.tensorboard:
        sinks.append(stack.enter_context(closing(_TensorBoard(plan))))
    if log.wandb:
        sinks.append(stack.enter_context(closing(_Wandb(plan, log.wandb, log.name))))
    if log.mlflow:
        sinks.append(stack.enter_context(closing(_Mlflow(plan, log.mlflow, log.name))))
    return sinks


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before:
            del os.environ[name]
        os.environ.update(before)


def _scalars(event: Event) -> dict[str, float]:
    if event["kind"] == "layers":
        return {f"{figure}/{layer}": value for figure, layer, value in layer_figures(event)}
    if not (group := {"step": "train", "eval": "eval"}.get(event["kind"])):
        return {}
    names = (*STEP_FIELDS, "total_tokens", *metrics_of(event))
    return {f"{group}/{name}": event[name] for name in names if event.get(name) is not None}


class _TensorBoard:
    def __init__(self, plan: Plan) -> None:
        from tensorboard.summary import Writer

        self._writer = Writer(str(plan.output / "tensorboard"))

    def __call__(self, event: Event) -> None:
        for name, value in _scalars(event).items():
            self._writer.add_scalar(name, value, event["step"], wall_time=event["time"])

    def close(self) -> None:
        self._writer.close()


class _Wandb:
    def __init__(self, plan: Plan, project: str, name: str | None) -> None:
        import wandb

        tracked = TrackedRun(plan.output, "wandb", name or os.environ.get("WANDB_NAME"))
        identity = os.environ.get("WANDB_RUN_ID") or tracked.id or tracked.derived_id()
        try:
            self._run = wandb.init(
                project=project,
                name=tracked.name,
                id=identity,
                resume="allow",
                dir=plan.output,
                config=plan.experiment,
                # The command line and the environment may hold secrets.
                settings=wandb.Settings(silent=True, console="off", x_disable_meta=True),
            )
        except wandb.Error as error:
            raise ConfigError(f"log.wandb: {error}") from error
        tracked.remember(identity)
        # Our own axis, since a resume may go over steps again and W&B's only counts up.
        self._run.define_metric("*", step_metric="step")
        self._failed = True

    def __call__(self, event: Event) -> None:
        if scalars := _scalars(event):
            self._run.log(scalars | {"step": event["step"]})
        elif event["kind"] == "run_ended":
            self._failed = event["status"] == "failed"

    def close(self) -> None:
        import wandb

        self._run.finish(exit_code=int(self._failed))
        wandb.teardown()  # or a later run in this process would keep this one's variables


class _Mlflow:
    def __init__(self, plan: Plan, experiment: str, name: str | None) -> None:
        import mlflow

        self._status = "FAILED"
        try:
            self._client = mlflow.MlflowClient()
            run = self._open(plan, experiment, TrackedRun(plan.output, "mlflow", name))
            self._id = run.info.run_id
            given = flatten(plan.experiment).items()
            values = {_key(key): each if isinstance(each, str) else json.dumps(each) for key, each in given}
            values = {
                key: each[: mlflow.utils.validation.MAX_PARAM_VAL_LENGTH] for key, each in values.items()
            }
            # A parameter cannot change, so a tag of the same name holds what a resume has made of it.
            known, tagged = run.data.params, run.data.tags
            changed = [key for key, each in values.items() if known.get(key, each) != each or key in tagged]
            self._client.log_batch(
                self._id,
                params=[mlflow.entities.Param(key, each) for key, each in values.items() if key not in known],
                tags=[mlflow.entities.RunTag(key, values[key]) for key in changed],
            )
        except mlflow.MlflowException as error:
            raise ConfigError(f"log.mlflow: {error}") from error

    def __call__(self, event: Event) -> None:
        from mlflow.entities import Metric

        if scalars := _scalars(event):
            when = round(event["time"] * 1000)
            metrics = [Metric(_key(name), value, when, event["step"]) for name, value in scalars.items()]
            # In the background, so that a server which is slow or gone does not hold up the launcher.
            self._client.log_batch(self._id, metrics, synchronous=False)
        elif event["kind"] == "run_ended":
            self._status = {"ok": "FINISHED", "interrupted": "KILLED"}.get(event["status"], "FAILED")

    def close(self) -> None:
        from mlflow import MlflowException

        try:
            self._client.set_terminated(self._id, self._status)
        except MlflowException as error:
            print(f"warning: log.mlflow: the run's end was not recorded: {error}", file=sys.stderr)

    def _open(self, plan: Plan, experiment: str, tracked: TrackedRun) -> Any:
        client = self._client
        found = client.get_experiment_by_name(experiment)
        within = found.experiment_id if found else client.create_experiment(experiment)
        if tracked.id and (runs := client.search_runs([within], f"attributes.run_id = '{tracked.id}'")):
            run = runs[0]
            client.update_run(run.info.run_id, "RUNNING", tracked.name)
        else:
            if tracked.id:
                text = f"MLflow's experiment {experiment} does not hold this run's earlier steps, so a new run starts"
                append_event(plan.output, "note", text=text)
            run = client.create_run(within, run_name=tracked.name)
        tracked.remember(run.info.run_id)
        return run


def _key(name: str) -> str:
    """With only the characters that MLflow allows."""
    return re.sub(r"[^\w./ -]", "_", name)
