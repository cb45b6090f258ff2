"""TensorBoard and Weights & Biases, fed by the same events as the console."""

import hashlib
from importlib.util import find_spec
from typing import Protocol

from primus_core.config.experiment import Experiment
from primus_core.errors import ConfigError
from primus_core.events import STEP_FIELDS, Event, metrics_of, read_events
from primus_core.plan import Plan


class Sink(Protocol):
    def __call__(self, event: Event) -> None: ...

    def close(self) -> None: ...


def check_sinks(experiment: Experiment) -> None:
    for name in ("tensorboard", "wandb"):
        if getattr(experiment.log, name) and find_spec(name) is None:
            how = f"`uv run --with {name} ...` or `pip install {name}`"
            raise experiment.error(f"this needs the {name} package: {how}", f"log.{name}")


def open_sinks(experiment: Experiment, plan: Plan) -> list[Sink]:
    log = experiment.log
    return [
        *([_TensorBoard(plan)] if log.tensorboard else []),
        *([_Wandb(plan, log.wandb)] if log.wandb else []),
    ]


def _scalars(event: Event) -> dict[str, float]:
    if not (group := {"step": "train", "eval": "eval"}.get(event["kind"])):
        return {}
    names = (*STEP_FIELDS, *metrics_of(event))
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
    def __init__(self, plan: Plan, project: str) -> None:
        import wandb

        # One W&B run for each run folder, however often that is resumed.
        began = read_events(plan.output)[0]["time"]
        identity = hashlib.sha256(f"{plan.output} {began}".encode()).hexdigest()[:16]
        try:
            self._run = wandb.init(
                project=project,
                name=plan.output.name,
                id=identity,
                resume="allow",
                dir=plan.output,
                config=plan.experiment,
                # The command line and the environment may hold secrets.
                settings=wandb.Settings(silent=True, console="off", x_disable_meta=True),
            )
        except wandb.Error as error:
            raise ConfigError(f"log.wandb: {error}") from error
        # Our own axis, since a resume may go over steps again and W&B's only counts up.
        self._run.define_metric("*", step_metric="step")
        self._failed = True

    def __call__(self, event: Event) -> None:
        if scalars := _scalars(event):
            self._run.log(scalars | {"step": event["step"]})
        elif event["kind"] == "run_ended":
            self._failed = event["status"] == "failed"

    def close(self) -> None:
        self._run.finish(exit_code=int(self._failed))
