"""`train.precision: fp8`: the layers' linears in FP8. Only their arithmetic changes, so checkpoints are as in bf16."""

from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.training.callbacks import Callback, CallbackContext
from torch import Tensor, nn

from primus_core.training import Run
from primus_kernels import fp8_linear, fp8_swiglu_mlp
from primus_megatron.model.kernels import kernel_impl
from primus_megatron.model.layer import GatedMLP
from primus_megatron.model.main_grad import with_buffers

_rounded: dict[Any, Any] = {}
"""The weights in FP8, from their first use in a step to its end."""


class ForgetRoundedWeights(Callback):
    def on_train_step_end(self, context: CallbackContext) -> None:
        _rounded.clear()


def use_fp8(run: Run, layers: nn.Module) -> None:
    experiment = run.experiment
    # Recomputing, FSDP and LoRA all say that memory is short.
    short = experiment.train.recompute != "none" or experiment.parallel.shard == "weights" or experiment.lora
    keeps = run.plan.layout.micro_batches > 1 and not short
    if experiment.model.moe:
        run.kernel("experts", "bf16", "PyTorch's grouped product is slower in FP8")
    for name, module in layers.named_modules():
        if isinstance(module, ColumnParallelLinear | RowParallelLinear):
            if _fits(module):
                module._forward_impl = partial(_product, module.config, keeps)
            else:
                shape = " x ".join(map(str, module.weight.shape))
                run.kernel(name.rpartition(".")[2], "bf16", f"FP8 needs multiples of 16, and it is {shape}")
        # An adapter sits on each linear, so it needs them apart.
        elif type(module) is GatedMLP and _fits(module.linear_fc2) and not experiment.lora:
            module.__class__, module.keeps_weights = _Mlp, keeps
        elif isinstance(module, GatedMLP):
            module.fuses = False


def _fits(linear: Any) -> bool:
    return not any(size % 16 for size in linear.weight.shape)


def _cache(keeps: bool) -> dict[Any, Any] | None:
    return _rounded if keeps and torch.is_grad_enabled() else None


def _product(
    config: TransformerConfig, keeps: bool, *, input: Tensor, weight: Tensor, bias: Tensor | None,
    allreduce_dgrad: bool, sequence_parallel: bool, tp_group: Any, **unused: Any,
) -> Tensor:  # fmt: skip
    if sequence_parallel or allreduce_dgrad:
        input = _whole(input, sequence_parallel, tp_group)
    (weight,), buffers = with_buffers(config, weight)
    output = fp8_linear(
        input, weight, weight_grad=buffers and buffers[0], weight_cache=_cache(keeps), impl=kernel_impl()
    )
    return output if bias is None else output + bias


def _whole(x: Tensor, sequence_parallel: bool, group: Any) -> Any:
    """Either way, the backward sums the ranks' partial gradients."""
    if sequence_parallel:
        return tensor_parallel.gather_from_sequence_parallel_region(x, group=group)
    return tensor_parallel.copy_to_tensor_model_parallel_region(x, group=group)


class _Mlp(GatedMLP):
    keeps_weights: bool

    def forward(self, hidden_states: Tensor, **unused: Any) -> Any:
        config, group = self.config, self.linear_fc1.tp_group
        (gate_up, down), buffers = self.ready_weights()
        part = fp8_swiglu_mlp(
            _whole(hidden_states, config.sequence_parallel, group),
            gate_up,
            down,
            weight_grads=buffers,
            weight_cache=_cache(self.keeps_weights),
            recompute=config.recompute_granularity == "selective",
            impl=kernel_impl(),
        )
        if config.sequence_parallel:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(part, group=group), None
        return tensor_parallel.reduce_from_tensor_model_parallel_region(part, group=group), None
