"""`parallel.copy_engine_gather`, for the distributed optimizer's weights and for FSDP's."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from primus_kernels.layers.copy_engine import CopyEngineAllGather, start_all_gather

type Function = Callable[..., Any]

_started: Any = None
"""The event that ends the newest gather. A group's gathers share a stream, so it ends the earlier ones too."""


def all_gather(original: Function) -> Function:
    def gather(whole: Tensor, shard: Tensor, *, group: Any, async_op: bool) -> None:
        global _started
        if group.size() == 1:  # such as that of experts with no second copy
            original(whole, shard, group=group, async_op=async_op)
            return
        _started = start_all_gather(whole, shard, group)
        if not async_op:
            _started.wait()

    return gather


def with_our_handle(original: Function) -> Function:
    def start(self: Any, force_sync: bool = False) -> None:
        global _started
        _started = None
        original(self, force_sync)
        if _started and self.param_gather_handle is not None:
            self.param_gather_handle = _started

    return start


def fully_shard(original: Function) -> Function:
    def shard(*args: Any, **options: Any) -> Any:
        unit = original(*args, **options)
        unit.set_custom_all_gather(CopyEngineAllGather())
        return unit

    return shard
