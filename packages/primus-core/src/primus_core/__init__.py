"""Engine-neutral core of Primus.

Backends import `primus_core.backend` and `primus_core.training`. Every other module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from primus_core.api import TrainedRun, train
    from primus_core.config.experiment import Experiment
    from primus_core.config.objective import Objective
    from primus_core.errors import ConfigError, PrimusError
    from primus_core.events import read_events
    from primus_core.loading.load import load_experiment
    from primus_core.model.family import Family

__all__ = [
    "ConfigError",
    "Experiment",
    "Family",
    "Objective",
    "PrimusError",
    "TrainedRun",
    "load_experiment",
    "read_events",
    "train",
]

_HOMES = {
    "ConfigError": "errors",
    "Experiment": "config.experiment",
    "Family": "model.family",
    "Objective": "config.objective",
    "PrimusError": "errors",
    "TrainedRun": "api",
    "load_experiment": "loading.load",
    "read_events": "events",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` does not pay for pydantic.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
