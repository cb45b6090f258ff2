"""AdamW's moments and the gradients in bf16, without ever holding an fp32 copy of either."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from megatron.core.optimizer import DistributedOptimizer
from torch import Tensor

type Function = Callable[..., Any]

_MOMENTS = ("exp_avg", "exp_avg_sq")


def with_bf16_moments(original: Function) -> Function:
    return lambda self, optimizer, config, init_state_fn: original(self, optimizer, config, _init_state)


def _init_state(optimizer: torch.optim.Optimizer, config: Any) -> None:
    for weight in (each for group in optimizer.param_groups for each in group["params"]):
        if not (state := optimizer.state[weight]):
            state.update({name: torch.zeros_like(weight, dtype=torch.bfloat16) for name in _MOMENTS})


def loaded_as_bf16(original: Function) -> Function:
    """torch gives a loaded state the dtype of its parameter."""

    def cast(weight: Tensor, value: Tensor, number: int, groups: Any, key: Any = None) -> Any:
        if key in _MOMENTS:
            return value.to(weight.device, torch.bfloat16)
        return original(weight, value, number, groups, key)

    return cast


def gradients_in_place(original: Function) -> Function:
    """The fused step reads them from Megatron's buffer."""

    def point(self: Any) -> None:
        sharded = isinstance(self, DistributedOptimizer)
        weights, masters = (
            (
                self.model_float16_groups + self.model_fp32_groups,
                self.shard_fp32_from_float16_groups + self.shard_fp32_groups,
            )
            if sharded
            else (
                self.float16_groups + self.fp32_from_fp32_groups,
                self.fp32_from_float16_groups + self.fp32_from_fp32_groups,
            )
        )
        for weight, master in zip(chain(*weights), chain(*masters), strict=True):
            master.grad_dtype = None
            master.grad = self._model_grad_shard(weight) if sharded else weight.main_grad

    return point
