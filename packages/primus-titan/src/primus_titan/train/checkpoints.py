"""TorchTitan's checkpoint manager, made to load what core chose and to report what it saves."""

from collections import ChainMap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torchtitan.components.checkpoint import MODEL, CheckpointManager, ModelWrapper

from primus_core.training import Run, checksums


class Checkpoints:
    def __init__(self, manager: CheckpointManager, run: Run, stopping: Callable[[], bool]) -> None:
        self._manager, self._run, self._stopping = manager, run, stopping

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    @torch.no_grad()
    def load(self, step: int) -> None:
        """The manager's own would take the newest folder, complete or not."""
        if resume := self._run.plan.resume:
            states = self._manager._states_to_load(model_only=False)
            self._manager.dcp_load(states, str(resume.path), from_hf=False, from_quantized=False)

    def save(self, step: int, last_step: bool) -> None:
        last = last_step or self._stopping()
        if self._manager._should_save(step, last):
            # The manager keeps the tensors that it saw first, and FSDP may have moved a padded shard since.
            self._manager.states[MODEL] = ModelWrapper(self._manager.states[MODEL].model)
            self._manager.save(step, last)
            path = Path(self._manager._create_checkpoint_id(step))
            shares: list[Any] = [{}] * dist.get_world_size()
            # Each rank's own files are still in its node's page cache.
            dist.all_gather_object(shares, checksums(path, f"__{self._run.rank}_*"))
            self._run.saved(step, path, ChainMap(*shares))
