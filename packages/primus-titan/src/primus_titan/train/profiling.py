"""The experiment's `profile` section. TorchTitan's own profiler can only repeat at a fixed period."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from primus_core.training import Run


class Profiling:
    def __init__(self, run: Run) -> None:
        self._run, self._settings = run, run.experiment.profile
        first = self._settings.start_step or 0
        self._traced = range(first, first + self._settings.steps if first else 0)
        self._trace: torch.profiler.profile | None = None
        self._recording = self._settings.memory
        if self._recording:
            torch.cuda.memory._record_memory_history(stacks="python")

    def mark(self, name: str) -> AbstractContextManager[Any]:
        marked: AbstractContextManager[Any] = (
            torch.cuda.nvtx.range(name) if self._settings.nvtx else nullcontext()
        )
        return marked

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        if step in self._traced[:1]:
            self._trace = torch.profiler.profile(record_shapes=True)
            self._trace.start()
        with self.mark("train_step"):
            yield
        if self._recording:
            self._recording = False
            path = self._path(f"memory-rank-{self._run.rank}.pickle")
            torch.cuda.memory._dump_snapshot(path)
            torch.cuda.memory._record_memory_history(None)
        if step in self._traced[-1:]:
            self.finish()

    def finish(self) -> None:
        trace, self._trace = self._trace, None
        if trace:
            trace.stop()
            trace.export_chrome_trace(self._path(f"trace-rank-{self._run.rank}.json.gz"))

    def _path(self, name: str) -> str:
        path = self._run.plan.output / "profile" / name
        path.parent.mkdir(exist_ok=True)
        return str(path)
