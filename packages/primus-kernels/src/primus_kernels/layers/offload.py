"""Keeping the inputs of checkpointed layers in the host's memory until the backward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor


@contextmanager
def offloading(width: int) -> Iterator[None]:
    """Offloads what autograd saves of the residual stream. Each copy overlaps the next layer's work."""
    newest: _Offloaded | None = None

    def pack(saved: Tensor) -> "Tensor | _Offloaded":
        nonlocal newest
        if saved.ndim != 3 or saved.size(-1) != width:
            return saved.detach()
        if newest:
            newest.release()
        newest = _Offloaded(saved.detach(), newest)
        return newest

    # The last one is never released, since the backward needs it first.
    with torch.autograd.graph.saved_tensors_hooks(
        pack, lambda kept: kept if isinstance(kept, Tensor) else kept.take()
    ):
        yield
    newest = None  # autograd keeps the hooks


class _Offloaded:
    """The computing stream owns the device's copy, and waits for each transfer before it reads or frees it."""

    def __init__(self, tensor: Tensor, earlier: "_Offloaded | None") -> None:
        self._device, self._earlier = tensor.device, earlier
        self._on_device: Tensor | None = tensor
        self._on_host = torch.empty_like(tensor, device="cpu", pin_memory=True)
        self._copy(self._on_host, tensor)

    def release(self) -> None:
        self._copied.wait()
        self._on_device = None

    def take(self) -> Tensor:
        tensor = self._fetch()
        self._copied.wait()
        if self._earlier:
            self._earlier._fetch()
        return tensor

    def _fetch(self) -> Tensor:
        if self._on_device is None:
            self._on_device = torch.empty_like(self._on_host, device=self._device)
            self._copy(self._on_device, self._on_host)
        return self._on_device

    def _copy(self, target: Tensor, source: Tensor) -> None:
        stream = _copy_stream(self._device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        self._copied = stream.record_event()


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
