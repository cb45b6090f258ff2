"""What happens between MaxText's steps: reports, evaluations, saves and traces."""

import math
import resource
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import jax
from flax.core.spmd import logical_axis_rules

from primus_core.backend import Schedule
from primus_core.training import Run
from primus_maxtext.train.checkpoints import save
from primus_maxtext.train.hosts import StopRequest, on_any_host


class Stopped(Exception):
    """The run was asked to stop, and has saved."""


class Observer:
    def __init__(self, run: Run, config: Any) -> None:
        self.run, self._config = run, config
        self._rate = Schedule.of(run.experiment)
        self._stop = StopRequest()
        self._first = run.plan.resume.step + 1 if run.plan.resume else 1
        self.step = self._first
        """The one that is being queued."""
        self._reporter = ThreadPoolExecutor(1, "reporter")
        self._reports: list[Future[None]] = []
        start, steps = run.experiment.profile.start_step, run.experiment.profile.steps
        self._traced = range(max(start, self._first), start + steps) if start else range(0)

    def before_step(self, step: int, device: dict[str, Any], loop: dict[str, Any]) -> None:
        self.step = step
        if step == self._first:
            self._evaluate_if_due(step - 1, device, loop)
            if self.run.due.stop:
                raise Stopped
            self.run.start_clock()
        if step in self._traced[:1]:
            self.finish_report()
            jax.profiler.start_trace(self.run.plan.output / "profile")

    def after_step(
        self, step: int, metrics: dict[str, Any], device: dict[str, Any], loop: dict[str, Any]
    ) -> None:
        """The step has been queued. A thread waits for it and takes its time, while this one queues the next."""
        experiment = self.run.experiment
        self.finish_report()
        self._reports.append(self._reporter.submit(self._report_step, step, metrics))
        last = step == experiment.train.steps
        stops = self._stop.reached(step) and not last
        if step in self._traced and (step == self._traced[-1] or last or stops):
            self.finish_report()
            jax.profiler.stop_trace()
        self._save_if_due(step, device, stopping=stops)
        self._evaluate_if_due(step, device, loop)
        self._save_if_due(step, device)  # the evaluation may have made it the best step, or the last
        if self.run.due.stop and step in self._traced[:-1] and not stops:
            jax.profiler.stop_trace()
        if stops or self.run.due.stop:
            raise Stopped

    def finish_report(self) -> None:
        """Wait until the queued step, if there is one, is reported. Raises when it diverged."""
        while self._reports:
            self._reports.pop().result()

    def spike_limit(self) -> float:
        if not self.run.experiment.optimizer.skip_spikes:
            return math.inf
        self.finish_report()
        return self.run.spike_limit(self.step)

    def _save_if_due(self, step: int, device: dict[str, Any], *, stopping: bool = False) -> None:
        if self.run.due.save(step, on_any_host, stopping=stopping):
            self.finish_report()
            path = self.run.plan.output / "checkpoints" / f"step-{step}"
            self.run.saved(step, path, save(path, device["state"], self._config))

    def _evaluate_if_due(self, step: int, device: dict[str, Any], loop: dict[str, Any]) -> None:
        if self.run.due.evaluation(step):
            self.finish_report()
            held_out = loop["eval_data_iterator"]
            self.run.evaluate(step, lambda name: {"loss": self._evaluate(device, held_out(name))})

    def _report_step(self, step: int, results: dict[str, Any]) -> None:
        metrics = results["scalar"]
        loss = jax.block_until_ready(metrics["learning/lm_loss"])
        ended = time.perf_counter()  # on a GPU, the figures reach the host only once the next step is queued
        self.run.step(
            step,
            ended=ended,
            loss=float(loss),
            grad_norm=float(metrics["learning/raw_grad_norm"]),
            lr=self._rate(step),
            peak_memory=_peak_memory(),
            metrics={"balance_loss": self._balance_loss(metrics), **self._z_losses(metrics)},
        )
        if self.run.layers_due(step):
            found = jax.tree.map(lambda each: each.tolist(), [results["squares"], results["expert_load"]])
            self.run.layers(step, *found)

    def _z_losses(self, metrics: dict[str, Any]) -> dict[str, float]:
        """Means over the tokens and the layers, before their weights."""
        experiment, found = self.run.experiment, {}
        if weight := experiment.train.z_loss:
            tokens = max(float(metrics["learning/total_weights"]), 1)
            found["z_loss"] = float(metrics["learning/z_loss"]) / weight / tokens
        if "learning/router_z" in metrics:
            routed = experiment.tokens_per_step * len(experiment.model.expert_layers)
            found["router_z_loss"] = float(metrics["learning/router_z"]) / routed
        return found

    def _balance_loss(self, metrics: dict[str, Any]) -> float | None:
        """The mean over the layers, before its weight. MaxText does not take it when the weight is 0."""
        model = self.run.experiment.model
        if not (model.moe and model.moe.balance_loss):
            return None
        layers = len(model.expert_layers)
        return float(metrics["learning/moe_lb_loss"]) / model.moe.balance_loss / layers

    def _evaluate(self, device: dict[str, Any], batches: Any) -> float:
        sums = []
        for batch in batches:
            with jax.set_mesh(device["mesh"]), logical_axis_rules(self._config.logical_axis_rules_for_eval):
                sums.append(device["p_eval_step"](device["state"], batch)["scalar"])
        loss, tokens = (
            sum(float(each[f"evaluation/total_{name}"]) for each in sums) for name in ("loss", "weights")
        )
        return loss / max(tokens, 1)


def _peak_memory() -> int:
    """Bytes, on the device of this host that needed most."""
    peaks = [stats["peak_bytes_in_use"] for each in jax.local_devices() if (stats := each.memory_stats())]
    return int(max(peaks, default=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024))


# How the patches, which are made before the run starts, reach it.
OBSERVER: ContextVar[Observer] = ContextVar("observer")
