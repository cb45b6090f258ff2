"""Megatron's callbacks, turned into the run's events."""

from pathlib import Path
from typing import Any

import torch
from megatron.core.optimizer_param_scheduler import get_canonical_lr_for_logging
from megatron.core.utils import configure_nvtx_profiling, unwrap_model
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.checkpointing import get_checkpoint_name
from megatron.training.global_vars import get_run_config

import primus_kernels
from primus_core.pytorch import Profiler, gather_checksums, on_any_rank, peak_memory
from primus_core.training import Run
from primus_kernels.layers.router import expert_loads, finish_balancing
from primus_megatron.model.graphs import GraphedDecoder, use_graphs
from primus_megatron.patches.background import taken, written
from primus_megatron.train.norms import sums_of_squares
from primus_megatron.train.step import LOSS


class Observer(Callback):
    def __init__(self, run: Run) -> None:
        self._run = run
        self._lr = 0.0
        self._saving: list[int] = []
        self._stages: list[Any] = []
        self._graphed: GraphedDecoder | None = None

    def on_setup_start(self, context: CallbackContext) -> None:
        configure_nvtx_profiling(self._run.experiment.profile.nvtx)
        self._profiler = Profiler(self._run)

    def on_train_start(self, context: CallbackContext) -> None:
        self._stages = unwrap_model(context.model)
        self._graphed = use_graphs(self._run, context.model[0])
        self._run.start_clock()

    def on_train_step_start(self, context: CallbackContext) -> None:
        step, experiment = context.train_state.iteration + 1, self._run.experiment
        if step - 1 == self._run.due.start > 0 or experiment.optimizer.skip_spikes:
            # The scheduler counts rows, which no longer match the steps after another batch size or a skipped step.
            context.scheduler.num_steps = (step - 1) * experiment.train.global_batch_size
            context.scheduler.step(0)
        if experiment.optimizer.skip_spikes:
            context.optimizer.config.grad_norm_skip_threshold = self._run.spike_limit(step)
        # By the end of the step, the scheduler has moved on to the next one's rate.
        self._lr = get_canonical_lr_for_logging(context.optimizer.param_groups) or 0.0
        self._profiler.before_step(step)

    def on_train_step_end(self, context: CallbackContext) -> None:
        for choice in primus_kernels.choices():
            self._run.kernel(choice.op, choice.impl, choice.reason)
        for stage in self._stages:
            if stage.host.fp8_cache:
                stage.host.fp8_cache.clear()
        # Only the last pipeline stage has these, and that is the stage that reports.
        metrics = {name: float(value) for name, value in context.loss_dict.items()}
        memory, loss = self._peak_memory(), metrics.pop(LOSS, 0.0)
        step, model = context.train_state.iteration + 1, self._run.experiment.model
        layers = [layer for stage in self._stages for layer in stage.decoder.layers] if model.moe else []
        routers = [layer.router for layer in layers if layer.router]
        loads = expert_loads(routers) if self._run.layers_due(step) else None
        self._run.step(
            step,
            loss=loss,
            grad_norm=float(context.grad_norm),
            lr=self._lr,
            peak_memory=memory,
            metrics={**metrics, **(finish_balancing(self._stages[0].host, routers) if model.moe else {})},
        )
        if loads is not None:
            self._run.layers(step, sums_of_squares(context.model, context.optimizer, model), loads)
        self.finish_saves(wait=False)
        get_run_config().checkpoint.save_interval = None
        save_if_due(self._run, step)
        self._profiler.after_step(step)

    def on_train_end(self, context: CallbackContext) -> None:
        self._profiler.finish()

    def on_checkpoint_saved(self, context: CallbackContext) -> None:
        # A save waits for the one before it, so only the newest can still be unwritten.
        self._report_saves()
        self._saving.append(context.durable_iteration)
        self.finish_saves(wait=False)

    def finish_saves(self, *, wait: bool) -> None:
        if written(wait=wait):
            self._report_saves()

    def _report_saves(self) -> None:
        for step in self._saving:
            path = Path(get_checkpoint_name(self._run.plan.native["save"], step, return_base_dir=True))
            self._run.saved(step, path, taken.pop(path, None) or gather_checksums(path))
        self._saving.clear()

    def _peak_memory(self) -> int:
        """Bytes, on the rank that needed most."""
        peak = self._graphed.peak_memory() if self._graphed else peak_memory(self._run)
        if self._run.plan.layout.world_size == 1:
            return peak
        most = torch.tensor(peak, device=torch.cuda.current_device())
        torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX)
        return int(most)


def save_if_due(run: Run, step: int) -> None:
    """Megatron's loop looks at its intervals last in each step, and then saves or exits in its own way."""
    config = get_run_config()
    if run.due.save(step, on_any_rank):
        config.checkpoint.save_interval = 1
    if run.due.stop:
        config.train.exit_interval = 1
