"""Saving in MaxText's own format, into a folder named for the steps done."""

import shutil
from pathlib import Path
from typing import Any

import jax
from jax.experimental import multihost_utils
from maxtext.common import checkpoint_context, train_state_nnx
from orbax.checkpoint import v1 as orbax


def save(path: Path, state: Any, config: Any) -> None:
    """Returns when every host has finished writing."""
    if jax.process_index() == 0:
        path.parent.mkdir(exist_ok=True)
        for torn in path.parent.glob("*.orbax-checkpoint-tmp*"):
            shutil.rmtree(torn)
    multihost_utils.sync_global_devices("primus_save")
    with checkpoint_context.build_context(
        ocdbt_target_data_file_size_bytes=config.checkpoint_storage_target_data_file_size_bytes,
        checkpoint_storage_concurrent_gb=config.checkpoint_storage_concurrent_gb,
    ):
        orbax.save_checkpointables(
            path,
            {"items": train_state_nnx.to_checkpoint_dict(state)},
            overwrite=True,  # core found no complete checkpoint of this step
            custom_metadata={"scan_layers": config.scan_layers},
        )
