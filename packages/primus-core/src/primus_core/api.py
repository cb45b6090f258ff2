"""Training from a Python program or a notebook."""

import os
import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from primus_core.backends.registry import require_backend
from primus_core.checkpoint.scores import best_checkpoints
from primus_core.checkpoint.store import complete_checkpoints
from primus_core.cluster.launcher import sized
from primus_core.config.experiment import Experiment
from primus_core.errors import ConfigError, PrimusError
from primus_core.events import Event, append_event, metrics_of
from primus_core.launch import train as launch
from primus_core.launch.folder import choose_folder
from primus_core.launch.submit import runs_elsewhere
from primus_core.loading.load import load_experiment
from primus_core.loading.published import fit_preset
from primus_core.report.history import History


@dataclass(frozen=True)
class TrainedRun(os.PathLike[str]):
    """A run that has ended. It serves as the path of its folder."""

    folder: Path
    step: int
    loss: float | None
    """Of the last step."""
    evaluation: dict[str, float | None]
    """The loss and the metrics of the last one."""
    checkpoint: Path | None
    best_checkpoint: Path | None
    """Under `checkpoint.keep_best`."""

    def __fspath__(self) -> str:
        return str(self.folder)

    @classmethod
    def _read(cls, folder: Path, experiment: Experiment) -> Self:
        history, saved = History.read(folder), complete_checkpoints(folder)
        step, held_out = history.last_step or {}, history.last_eval
        return cls(
            folder,
            (step or held_out or {}).get("step", 0),
            step.get("loss"),
            {"loss": held_out["loss"], **metrics_of(held_out)} if held_out else {},
            saved[-1].path if saved else None,
            best_checkpoints(folder)[0].path
            if saved and held_out and experiment.checkpoint.keep_best
            else None,
        )


def train(
    experiment: Experiment | Mapping[str, Any] | str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | Sequence[str] = (),
    *,
    backend: str | None = None,
    on_event: Callable[[Event], object] | None = None,
) -> TrainedRun:
    """Train on this machine as `primus train` does, and return when the run has ended.

    A mistake raises ConfigError, and a failed run PrimusError. An exception in `on_event`, or an interrupt, saves
    and stops the run, and is then raised.
    """
    if not isinstance(experiment, Experiment):
        experiment = load_experiment(experiment, overrides, backend=backend)
    elif overrides or backend not in (None, experiment.backend):
        raise ConfigError(
            "an Experiment is resolved already. Give the overrides and the backend to load_experiment."
        )
    experiment = fit_preset(sized(experiment))
    if runs_elsewhere(experiment):
        problem = "from Python, a run stays on this machine. Submit it with `primus train`."
        raise experiment.error(problem, "launch.mode", "launch.container.image")
    folder = choose_folder(experiment).absolute()
    listener = _Listener(folder, on_event)
    code = launch.train(experiment, require_backend(experiment.backend), folder, [], [listener])
    if listener.error:
        raise listener.error
    if code == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if code == 1:
        raise PrimusError(f"training was interrupted: {listener.cause}")
    if code:  # another signal, which was meant to end this process
        raise SystemExit(code)
    return TrainedRun._read(folder, experiment)


class _Listener:
    def __init__(self, folder: Path, on_event: Callable[[Event], object] | None) -> None:
        self._folder, self._on_event, self._training = folder, on_event, False
        self.error: BaseException | None = None
        self.cause: str | None = None

    def __call__(self, event: Event) -> None:
        self._training |= event["kind"] == "training_started"
        self.cause = event.get("cause", self.cause)
        if self._on_event and not self.error:
            try:
                self._on_event(dict(event))
            except BaseException as error:  # noqa: BLE001  (raised again once the run has saved)
                self.error = error
                append_event(self._folder, "stop_requested", launcher=0, signal="SIGINT", save=self._training)
