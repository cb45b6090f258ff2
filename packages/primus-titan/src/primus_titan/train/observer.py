"""The trainer's metrics, turned into the run's events."""

import math
import signal
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchtitan.tools.utils import NoColor

import primus_kernels
from primus_core.pytorch import peak_memory
from primus_core.training import Run

type Sums = dict[str, Tensor]  # a micro-batch's sum and count, by name


class Observer:
    """Stands in for TorchTitan's `MetricsProcessor`. It also settles when the ranks stop early."""

    color = NoColor()

    def __init__(self, run: Run, finish_balancing: Callable[[], Mapping[str, float | None]]) -> None:
        self.finish_balancing = finish_balancing
        self._run, self._gpu = run, run.plan.machine.device == "gpu"
        self._signalled = False
        self.sums: list[Sums] = []
        self.stopping = False
        """Whether any rank had been asked to stop by the end of the last step. The same on all of them."""
        # The trainer reads and writes these for its own log.
        self.ntokens_since_last_log = 0
        self.data_loading_times: deque[float] = deque(maxlen=1)
        self.device_memory_monitor = SimpleNamespace(
            device_name=run.plan.machine.name, get_peak_stats=self._stats
        )

    def start(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_signalled", True))
        self._run.start_clock()

    def should_log(self, step: int) -> bool:
        return True

    def log(
        self, step: int, loss: float, worst: float, grad_norm: float, extra_metrics: dict[str, Any]
    ) -> None:
        for choice in primus_kernels.choices():
            self._run.kernel(choice.op, choice.impl, choice.reason)
        # A stage without the loss has a negative number in its place.
        loss, memory, signalled, named = self._largest(
            loss, peak_memory(self._run), self._signalled, any(self.sums)
        )
        metrics, self.sums = means(self.sums) if named else {}, []
        self.stopping = bool(signalled)
        self._run.step(
            step,
            loss=loss,
            grad_norm=grad_norm,
            lr=extra_metrics["lr"],
            peak_memory=int(memory),
            metrics={**metrics, **self.finish_balancing()},
        )

    def close(self) -> None:
        pass

    def _largest(self, *values: float) -> list[float]:
        """Of each value, over the ranks."""
        if self._run.plan.layout.world_size == 1:
            return list(values)
        most = torch.tensor(values, dtype=torch.float64, device="cuda" if self._gpu else "cpu")
        most.nan_to_num_(math.inf, math.inf)  # a maximum may drop a NaN
        dist.all_reduce(most, dist.ReduceOp.MAX)
        return most.tolist()

    def _stats(self) -> SimpleNamespace:
        peak, capacity = peak_memory(self._run), self._run.plan.machine.memory or math.nan
        return SimpleNamespace(max_reserved_gib=peak / 2**30, max_reserved_pct=100 * peak / capacity)


def means(sums: list[Sums]) -> dict[str, float]:
    """Over all ranks, of which only the last stage's know the names. Tensor ranks repeat both sum and count."""
    ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, [(name, pair.tolist()) for each in sums for name, pair in each.items()])
    totals: Sums = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
    for name, pair in chain(*ranks):
        totals[name] += torch.tensor(pair)
    return {name: float(total / count) for name, (total, count) in totals.items()}
