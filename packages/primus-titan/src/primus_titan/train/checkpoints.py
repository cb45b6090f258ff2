"""TorchTitan's checkpoint manager, made to load what core chose and to report what it saves."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torchtitan.components.checkpoint import MODEL, CheckpointManager, ModelWrapper

from primus_core.training import Run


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
            self._run.saved(step, Path(self._manager._create_checkpoint_id(step)))
