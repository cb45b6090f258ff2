"""Saving in MaxText's own format, into a folder named for the steps done."""

import json
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from maxtext.common import checkpoint_context, train_state_nnx
from orbax.checkpoint import v1 as orbax

from primus_core.training import checksums


def save(path: Path, state: Any, config: Any) -> dict[str, str]:
    """Returns when every host has finished writing, with the checksums that they took of their own files."""
    if jax.process_index() == 0:
        path.parent.mkdir(exist_ok=True)
        for torn in path.parent.glob("step-*.orbax-checkpoint-tmp*"):
            shutil.rmtree(torn)
    multihost_utils.sync_global_devices("primus_save")
    with checkpoint_context.build_context(
        ocdbt_target_data_file_size_bytes=config.checkpoint_storage_target_data_file_size_bytes,
        checkpoint_storage_concurrent_gb=config.checkpoint_storage_concurrent_gb,
        async_checkpointing_timeout_secs=config.async_checkpointing_timeout_secs,
    ):
        orbax.save_checkpointables(
            path,
            {"items": train_state_nnx.to_checkpoint_dict(state)},
            overwrite=True,  # core found no complete checkpoint of this step
            custom_metadata={"scan_layers": config.scan_layers},
        )
    own = checksums(path, f"items/ocdbt.process_{jax.process_index()}/**/*")
    return own if jax.process_count() == 1 else _gathered(own)


def _gathered(own: dict[str, str]) -> dict[str, str]:
    """JAX gathers only arrays of one shape, and JSON may end in spaces."""
    text = json.dumps(own).encode()
    longest = int(multihost_utils.process_allgather(np.array(len(text))).max())
    shares = multihost_utils.process_allgather(np.frombuffer(text.ljust(longest), np.uint8))
    return {name: checksum for share in shares for name, checksum in json.loads(share.tobytes()).items()}
