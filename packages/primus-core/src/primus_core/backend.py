"""What a backend needs to describe an engine and plan a run. Quick to import.

What it needs inside a worker is in `primus_core.training`.
"""

from primus_core.backends.copy_engine import check_copy_engine, no_copy_engine
from primus_core.backends.features import check_features, model_features
from primus_core.backends.layers import BETWEEN_LAYERS, RECURRENT, check_layer_layout
from primus_core.backends.lazy import LazyBackend
from primus_core.backends.partition import balanced_partition
from primus_core.backends.precision import check_fp8, check_optimizer_dtypes
from primus_core.backends.protocol import Backend
from primus_core.backends.traits import EngineTraits, even_partition
from primus_core.checkpoint.store import Checkpoint
from primus_core.cli import main
from primus_core.config.experiment import Experiment
from primus_core.config.keys import unlisted_keys
from primus_core.config.layout import require_divisor
from primus_core.config.native import Alias, NativeKey, as_bool
from primus_core.config.schedule import Schedule
from primus_core.errors import ConfigError, PrimusError
from primus_core.model.description import Model
from primus_core.model.specs import Layer, layer_specs
from primus_core.patches.patch import Patch, Replace
from primus_core.plan import Machine, Plan, Request, Translation

__all__ = [
    "BETWEEN_LAYERS",
    "RECURRENT",
    "Alias",
    "Backend",
    "Checkpoint",
    "ConfigError",
    "EngineTraits",
    "Experiment",
    "Layer",
    "LazyBackend",
    "Machine",
    "Model",
    "NativeKey",
    "Patch",
    "Plan",
    "PrimusError",
    "Replace",
    "Request",
    "Schedule",
    "Translation",
    "as_bool",
    "balanced_partition",
    "check_copy_engine",
    "check_features",
    "check_fp8",
    "check_layer_layout",
    "check_optimizer_dtypes",
    "even_partition",
    "layer_specs",
    "main",
    "model_features",
    "no_copy_engine",
    "require_divisor",
    "unlisted_keys",
]
