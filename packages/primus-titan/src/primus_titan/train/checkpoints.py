"""TorchTitan's checkpoint manager, made to load what core chose and to report what it saves."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict_loader import load
from torchtitan.components.checkpoint import MODEL, CheckpointManager

from primus_core.pytorch import gather_checksums, on_any_rank
from primus_core.training import Run
from primus_titan.model.names import stored_tensors


class Checkpointer:
    def __init__(
        self, manager: CheckpointManager, parts: list[nn.Module], run: Run, stopping: Callable[[], bool]
    ) -> None:
        self._manager, self._parts, self._run, self._stopping = manager, parts, run, stopping
        # The manager's own wrapper keeps the tensors that it saw first, and FSDP may have moved a padded shard since.
        manager.states[MODEL] = SimpleNamespace(state_dict=self._model_state)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    @torch.no_grad()
    def load(self, step: int) -> None:
        """The manager's own would take the newest folder, complete or not."""
        if resume := self._run.plan.resume:
            others = {name: state for name, state in self._manager.states.items() if name != MODEL}
            others = {} if self._run.experiment.eval.only else others
            load(others | self._model_state(), checkpoint_id=resume.path)

    def save(self, step: int, last_step: bool = False) -> None:
        if self._run.due.save(step, on_any_rank, stopping=self._stopping()):
            self._manager.save(step, last_step=True)
            path = self._run.plan.output / "checkpoints" / f"step-{step}"
            self._run.saved(step, path, gather_checksums(path))

    def _model_state(self) -> dict[str, Tensor]:
        """A LoRA run's is its adapter."""
        lora = self._run.experiment.lora
        # Last stage first, so that a tied embedding's original takes the place of its copy.
        tensors = stored_tensors(reversed(self._parts))
        return {key: each.detach() for key, each in tensors.items() if each.requires_grad or not lora}
