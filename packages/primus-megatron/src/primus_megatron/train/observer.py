"""Megatron's callbacks, turned into the run's events."""

import resource
from pathlib import Path
from typing import Any

import torch
from megatron.core.optimizer_param_scheduler import get_canonical_lr_for_logging
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.checkpointing import get_checkpoint_name

import primus_kernels
from primus_core.training import Run
from primus_megatron.model.attention import CausalAttention
from primus_megatron.train.step import LOSS


class Observer(Callback):
    def __init__(self, run: Run) -> None:
        self._run = run
        self._lr = 0.0
        self._attention: list[CausalAttention] = []

    def on_train_start(self, context: CallbackContext) -> None:
        modules = [module for stage in context.model for module in stage.modules()]
        self._attention = [module for module in modules if isinstance(module, CausalAttention)][:1]
        if self._run.plan.resume:
            self._continue_with_the_files_settings(context)
        self._run.start_clock()

    def on_train_step_start(self, context: CallbackContext) -> None:
        # By the end of the step, the scheduler has moved on to the next one's rate.
        self._lr = get_canonical_lr_for_logging(context.optimizer.param_groups) or 0.0

    def on_train_step_end(self, context: CallbackContext) -> None:
        for choice in primus_kernels.choices():
            self._run.kernel(choice.op, choice.impl, choice.reason)
        for attention in self._attention:
            if attention.choice:
                self._run.kernel("attention", *attention.choice)
        memory = self._peak_memory()
        self._run.step(
            context.train_state.iteration + 1,
            loss=_loss(context.loss_dict),
            grad_norm=float(context.grad_norm),
            lr=self._lr,
            peak_memory=memory,
        )

    def on_eval_end(self, context: CallbackContext) -> None:
        self._run.evaluated(context.train_state.iteration, _loss(context.total_loss_dict))

    def on_checkpoint_saved(self, context: CallbackContext) -> None:
        step = context.durable_iteration
        self._run.saved(
            step, Path(get_checkpoint_name(self._run.plan.native["save"], step, return_base_dir=True))
        )

    def _continue_with_the_files_settings(self, context: CallbackContext) -> None:
        experiment = self._run.experiment
        # The scheduler counts rows, which no longer match the steps once the batch size has changed.
        context.scheduler.num_steps = context.train_state.iteration * experiment.train.global_batch_size
        context.scheduler.step(0)
        settings = experiment.optimizer
        for group in context.optimizer.param_groups:
            group.update(betas=(settings.beta1, settings.beta2), eps=settings.eps)
        for wrapper in context.optimizer.chained_optimizers:
            # The distributed optimizer loads one step counter for all tensors, and AdamW would advance it
            # once for each of them.
            for state in () if wrapper.is_stub_optimizer else wrapper.optimizer.state.values():
                if "step" in state:
                    state["step"] = state["step"].clone()

    def _peak_memory(self) -> int:
        """Bytes, on the rank that needed most."""
        if self._run.plan.machine.device == "gpu":
            peak = torch.cuda.max_memory_allocated()
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if self._run.plan.layout.world_size == 1:
            return peak
        most = torch.tensor(peak, device=torch.cuda.current_device())
        torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX)
        return int(most)


def _loss(losses: dict[str, Any]) -> float:
    """Only the last pipeline stage has one, and that is the stage that reports."""
    return float(losses.get(LOSS, 0.0))
