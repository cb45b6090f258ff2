"""The plan's settings, through MaxText's own loader and validation."""

import os
from typing import Any

import jax
import pydantic
from maxtext.configs import pyconfig
from maxtext.configs.types import MaxTextConfig
from maxtext.utils import train_utils
from maxtext.utils.globals import MAXTEXT_CONFIGS_DIR

from primus_core.backend import ConfigError


def configure(native: dict[str, Any]) -> Any:
    """Raises ConfigError for what MaxText refuses."""
    for key in MaxTextConfig.model_fields:
        if (name := pyconfig.yaml_key_to_env_key(key)) in os.environ:
            raise ConfigError(f"{name} would change MaxText's {key} behind the experiment's back. Unset it.")
    # OmegaConf would expand `${...}` in a folder's name.
    literal = {k: v.replace("${", r"\${") if isinstance(v, str) else v for k, v in native.items()}
    try:
        # Not `initialize`, which writes an error to /dev/termination-log and exits.
        checked = pyconfig._initialize_pydantic(["", f"{MAXTEXT_CONFIGS_DIR}/base.yml"], **literal)
        config = pyconfig.HyperParameters(checked)
        train_utils.validate_train_config(config)
    except (AssertionError, ValueError, NotImplementedError) as error:
        raise ConfigError(f"MaxText refused these settings: {_cause(error)}") from error
    jax.config.update("jax_default_prng_impl", config.prng_impl)
    jax.config.update("jax_use_shardy_partitioner", config.shardy)
    jax.config.update("jax_remove_size_one_mesh_axis_from_type", config.remove_size_one_mesh_axis_from_type)
    return config


def _cause(error: Exception) -> str:
    if not isinstance(error, pydantic.ValidationError):
        return str(error)
    found = [(*map(str, each["loc"]), each["msg"].removeprefix("Value error, ")) for each in error.errors()]
    return "; ".join(": ".join(each) for each in found)
