"""What the patches put in place of TorchTitan's own."""

from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

type Function = Callable[..., Any]

SPIKE_LIMIT: ContextVar[float] = ContextVar("spike_limit")


def cpu_type(original: str) -> str:
    return "cpu"


def cpu_module(original: ModuleType) -> SimpleNamespace:
    # TorchTitan hands the current device to a barrier as an index, and torch.cpu gives a name.
    return SimpleNamespace(**vars(torch.cpu) | {"current_device": lambda: 0})


def cpu_form(original: Function) -> Function:
    return lambda *args: original(*args, use_cpu=True)


def through_floats(histc: Function) -> Function:
    return lambda values, **options: histc(values.double(), **options).to(values.dtype)


def fp32_table(embedding: Function) -> Function:
    def look_up(ids: torch.Tensor, table: torch.Tensor, *options: Any) -> Any:
        return embedding(ids, table.float() if torch.is_grad_enabled() else table, *options).to(table.dtype)

    return look_up


def no_transfers(original: Function) -> Function:
    return lambda stage: []


def only_in_training(method: Function) -> Function:
    return lambda stage, *args: method(stage, *args) if stage.has_backward else None


def keeping_graph(backward_input: Function) -> Function:
    def run(outputs: list[torch.Tensor], *rest: Any) -> Any:
        owners = list(map(torch.autograd.graph.get_gradient_edge, outputs))
        gradients, groups = backward_input(outputs, *rest)
        sent = tuple(each if each is None else each.contiguous() for each in gradients)
        return sent, [group | {"owners": owners} for group in groups]

    return run


def dropping_spikes(clip: Function) -> Function:
    def run(parameters: list[torch.Tensor], *args: Any, **options: Any) -> Any:
        norm = clip(parameters, *args, **options)
        if norm > SPIKE_LIMIT.get():
            for parameter in parameters:
                parameter.grad = None  # AdamW then leaves it, its moments and its count of steps alone
        return norm

    return run


def zero_on_device(total_norm: Function) -> Function:
    def run(gradients: list[torch.Tensor], *args: Any) -> Any:
        if gradients:
            return total_norm(gradients, *args)
        return torch.zeros((), device="cuda" if torch.distributed.get_backend() == "nccl" else "cpu")

    return run


def sleepless(time: ModuleType) -> SimpleNamespace:
    return SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
