"""Engine-neutral core of Primus.

Backends import `primus_core.backend` and `primus_core.training`. Every other module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from primus_core.config.experiment import Experiment
    from primus_core.config.objective import Objective
    from primus_core.errors import ConfigError
    from primus_core.events import read_events
    from primus_core.loading.load import load_experiment

__all__ = ["ConfigError", "Experiment", "Objective", "load_experiment", "read_events"]

_HOMES = {
    "ConfigError": "errors",
    "Experiment": "config.experiment",
    "Objective": "config.objective",
    "load_experiment": "loading.load",
    "read_events": "events",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` does not pay for pydantic.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
