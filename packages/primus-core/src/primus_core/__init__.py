"""Engine-neutral core of Primus.

Adapters import `primus_core.backend` and `primus_core.training`. Every other module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from primus_core.config.experiment import Experiment
    from primus_core.config.load import load_experiment
    from primus_core.errors import ConfigError
    from primus_core.run.events import read_events

__all__ = ["ConfigError", "Experiment", "load_experiment", "read_events"]

_HOMES = {
    "ConfigError": "errors",
    "Experiment": "config.experiment",
    "load_experiment": "config.load",
    "read_events": "run.events",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` does not pay for pydantic.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
