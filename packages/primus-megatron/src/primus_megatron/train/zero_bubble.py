"""The zero-bubble schedules, on Megatron's forward and backward steps. Their order is the projection's own.

A backward pass (B) finds the input's gradient and leaves the weights' matmuls for a later task (W).
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import schedules
from megatron.core.utils import get_model_config
from torch import Tensor

from primus_core.training import Action, PipelineSchedule, pipeline_program
from primus_kernels.layers import DeferredWeightGrads

type Losses = list[dict[str, Tensor]]


def forward_backward(
    name: str, *, forward_step_func: Callable[..., Any], data_iterator: Any, model: list[Any],
    num_microbatches: int, seq_length: int, micro_batch_size: int, forward_only: bool,
    force_all_reduce: bool = False, pg_collection: Any = None, **unused: Any,
) -> Losses:  # fmt: skip
    """What Megatron calls for a step's micro-batches, in training and in evaluation."""
    config, group = get_model_config(model[0]), parallel_state.get_pipeline_model_parallel_group()
    schedule = PipelineSchedule(name, group.size(), len(model), num_microbatches)
    (shape,) = schedules.get_tensor_shapes(
        seq_length=seq_length,
        micro_batch_size=micro_batch_size,
        decoder_seq_length=None,
        config=config,
        tp_group=parallel_state.get_tensor_model_parallel_group(),
        cp_group=parallel_state.get_context_parallel_group(),
    )
    links = _Links(group, shape, config.pipeline_dtype)
    batches = data_iterator if len(model) > 1 else [data_iterator]
    stages = {
        number: _Stage(chunk, own, forward_step_func, schedule, number)
        for number, chunk, own in zip(schedule.stages(group.rank()), model, batches, strict=True)
    }
    with ExitStack() as unsynchronized:
        for chunk in model:  # autograd's hooks fire before the deferred gradients are there
            unsynchronized.enter_context(chunk.no_sync())
        for action in pipeline_program(schedule, group.rank()):
            if forward_only and action.kind != "F":
                continue
            if action.rank != group.rank():
                links.post_receive(action)
                continue
            stage, arrived = stages[action.stage], links.take(action)
            with torch.profiler.record_function(f"{action.kind} {action.stage} {action.micro_batch}"):
                result = stage.run(action, arrived)
            links.send(action, result)
            if action.kind == "W" and action.micro_batch == num_microbatches - 1 and not force_all_reduce:
                stage.start_grad_sync()
    links.finish()
    last = stages[max(stages)]
    losses, tokens = last.losses, last.tokens
    if name == "zbv":
        losses, tokens = _from_first_rank(losses, tokens, group)
    if not forward_only:
        config.finalize_model_grads_func(
            model, tokens, pg_collection=pg_collection, force_all_reduce=force_all_reduce
        )
    return losses


class _Stage:
    """One model chunk, with what each of its micro-batches keeps between its tasks."""

    def __init__(
        self, chunk: Any, batches: Any, step: Callable[..., Any], schedule: PipelineSchedule, number: int
    ) -> None:
        self._chunk, self._batches, self._step, self._count = chunk, batches, step, schedule.micro_batches
        self._config, self._last = get_model_config(chunk), number == schedule.ranks * schedule.chunks - 1
        self._graphs: dict[int, tuple[Tensor | None, Tensor]] = {}
        self._deferred: dict[int, DeferredWeightGrads] = {}
        self.losses: Losses = []
        self.tokens = torch.zeros((), dtype=torch.int32, device=torch.cuda.current_device())

    def run(self, action: Action, arrived: Tensor | None) -> Tensor | None:
        if action.kind == "F":
            return self._forward(action.micro_batch, arrived)
        if action.kind == "W":
            self._deferred.pop(action.micro_batch).run()
            return None
        deferred = self._deferred[action.micro_batch] = DeferredWeightGrads()
        with deferred.collecting():
            return schedules.backward_step(*self._graphs.pop(action.micro_batch), arrived, self._config)

    def start_grad_sync(self) -> None:
        if self._chunk.ddp_config.overlap_grad_reduce:
            self._chunk.start_grad_sync()

    def _forward(self, micro_batch: int, arrived: Tensor | None) -> Tensor | None:
        training = torch.is_grad_enabled()
        arrived = None if arrived is None else arrived.requires_grad_(training)
        output, tokens = schedules.forward_step(
            *(self._step, self._batches, self._chunk, self._count, arrived, self.losses, self._config),
            cp_group_size=parallel_state.get_context_parallel_world_size(),
            is_first_microbatch=micro_batch == 0,
            is_last_stage=self._last,
        )
        if self._last:
            self.tokens += tokens
        else:  # Megatron widens the output of what it takes for the last chunk
            output = output.to(self._config.pipeline_dtype)
        sent = output.detach()
        if training:
            self._graphs[micro_batch] = arrived, output
            schedules.deallocate_output_tensor(output, self._config.deallocate_pipeline_outputs)
        return sent


class _Links:
    """Activations and their gradients on their way between stages."""

    def __init__(self, group: Any, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self._group, self._shape, self._dtype = group, shape, dtype
        self._arriving: dict[tuple[str, int, int], tuple[Tensor, Any]] = {}
        self._leaving: list[tuple[Tensor, Any]] = []

    def post_receive(self, action: Action) -> None:
        tensor = torch.empty(self._shape, dtype=self._dtype, device=torch.cuda.current_device())
        self._deliver(action, tensor, dist.irecv(tensor, group=self._group, group_src=action.rank))

    def take(self, action: Action) -> Tensor | None:
        tensor, work = self._arriving.pop((action.kind, action.stage, action.micro_batch), (None, None))
        if work:
            work.wait()
        return tensor

    def send(self, action: Action, result: Tensor | None) -> None:
        if not action.consumer:
            return
        assert result is not None
        result, rank = result.contiguous(), action.consumer[1]
        if rank == action.rank:  # the turn of the V
            self._deliver(action, result, None)
            return
        self._leaving = [each for each in self._leaving if not each[1].is_completed()]
        self._leaving.append((result, dist.isend(result, group=self._group, group_dst=rank)))

    def finish(self) -> None:
        for _, work in self._leaving:
            work.wait()

    def _deliver(self, action: Action, tensor: Tensor, work: Any) -> None:
        assert action.consumer
        self._arriving[action.kind, action.consumer[0], action.micro_batch] = tensor, work


def _from_first_rank(losses: Losses, tokens: Tensor, group: Any) -> tuple[Losses, Tensor]:
    """Megatron looks for the loss and the count of tokens on the pipeline's last rank."""
    if dist.get_backend(group) == "fake":  # launch.only_rank
        return losses, tokens
    found: list[Any] = [
        int(tokens),
        [{name: each.tolist() for name, each in loss.items()} for loss in losses],
    ]
    dist.broadcast_object_list(found, group=group, group_src=0)
    tensors = [
        {name: torch.tensor(each, device=tokens.device) for name, each in loss.items()} for loss in found[1]
    ]
    return tensors, tokens.fill_(found[0])
