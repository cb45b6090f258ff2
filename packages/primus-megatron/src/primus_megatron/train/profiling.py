"""The experiment's `profile` section, on torch's profiler and allocator."""

from pathlib import Path

import torch
from megatron.core.utils import configure_nvtx_profiling
from megatron.training.callbacks import Callback, CallbackContext

from primus_core.training import Run


class Profiling(Callback):
    def __init__(self, run: Run) -> None:
        self._run, self._settings = run, run.experiment.profile
        self._trace: torch.profiler.profile | None = None
        self._recording = False

    def on_setup_start(self, context: CallbackContext) -> None:
        configure_nvtx_profiling(self._settings.nvtx)
        if self._settings.memory:
            torch.cuda.memory._record_memory_history(stacks="python")
            self._recording = True

    def on_train_step_start(self, context: CallbackContext) -> None:
        if context.train_state.iteration + 1 == self._settings.start_step:
            self._trace = torch.profiler.profile(record_shapes=True)
            self._trace.start()

    def on_train_step_end(self, context: CallbackContext) -> None:
        if self._recording:
            torch.cuda.memory._dump_snapshot(str(self._file("memory", "pickle")))
            torch.cuda.memory._record_memory_history(None)
            self._recording = False
        if context.train_state.iteration + 2 == (self._settings.start_step or 0) + self._settings.steps:
            self.on_train_end(context)

    def on_train_end(self, context: CallbackContext) -> None:
        if self._trace:
            self._trace.stop()
            self._trace.export_chrome_trace(str(self._file("trace", "json.gz")))
            self._trace = None

    def _file(self, name: str, suffix: str) -> Path:
        folder = self._run.plan.output / "profile"
        folder.mkdir(exist_ok=True)
        return folder / f"{name}-rank-{self._run.rank}.{suffix}"
