"""Stand-ins for CUDA. Each gets the original and returns its replacement. None is applied on a GPU."""

from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch

type Function = Callable[..., Any]

_CPU = torch.device("cpu")


class _Stream:
    """Work on a CPU is finished when its call returns, so streams and events have nothing to wait for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def _done(self, *args: Any, **kwargs: Any) -> "_Stream":
        return self

    wait_stream = wait_event = record_event = record = wait = synchronize = query = _done


_STREAM = _Stream()


def _moved(value: Any) -> Any:
    is_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return _CPU if is_cuda else value


def on_cpu(original: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        kwargs.pop("pin_memory", None)
        if "device" in kwargs:
            kwargs["device"] = _moved(kwargs["device"])
        return original(*map(_moved, args), **kwargs)

    return call


def only_cpu_devices(original: Any) -> Any:
    """For a module that builds the name of a device from `current_device()`."""
    return SimpleNamespace(**vars(torch) | {"device": lambda name: _CPU})


def unmoved(original: Function) -> Function:
    return lambda self, *args, **kwargs: self


def cuda_type_name(original: Function) -> Function:
    """Megatron's optimizers sort parameters by names such as `torch.cuda.FloatTensor`."""

    def call(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    return call


def fp32_table(original: Function) -> Function:
    """CUDA's backward adds up a row's gradients in fp32, and the CPU's in the table's own type."""

    def call(ids: torch.Tensor, table: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        trained = table.requires_grad and torch.is_grad_enabled()
        return original(ids, table.float() if trained else table, *args, **kwargs).to(table.dtype)

    return call


def _constant(value: Any) -> Callable[[Function], Function]:
    return lambda original: lambda *args, **kwargs: value


nothing, no, zero, one = _constant(None), _constant(False), _constant(0), _constant(1)
current_device, stream, no_context = _constant(_CPU), _constant(_STREAM), _constant(nullcontext())


def stream_class(original: type) -> type:
    return _Stream


def manual_seed(original: Function) -> Function:
    return lambda seed: torch.default_generator.manual_seed(seed)


def get_rng_state(original: Function) -> Function:
    return lambda *args, **kwargs: torch.get_rng_state()


def set_rng_state(original: Function) -> Function:
    return lambda state, *args, **kwargs: torch.set_rng_state(state)


def allow_no_cuda(original: Function) -> Function:
    return lambda *args, **kwargs: original(*args, **kwargs | {"allow_no_cuda": True})


def uncached(original: Function) -> Function:
    """The cache of rotary tables is keyed by a CUDA device."""
    return lambda self, length, offset, packed, group: self._get_emb_and_scale(length, offset)
