"""What the shared layers get from Megatron: its parallel linears, process groups and gradient buffers.

Parameters are registered under Megatron's names, which its optimizers and checkpoints go by. Without
`dist_ckpt_optim_fully_reshardable`, a checkpoint also depends on the order in which the layers register them.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, get_cuda_rng_tracker
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.utils import ensure_params_ready
from torch import Tensor, nn

from primus_core.training import Run, layer_settings
from primus_kernels import linear_cross_entropy_into
from primus_kernels.layers.groups import Group
from primus_kernels.layers.host import Getter, Host, Projection, Split, holder
from primus_megatron.config.attention import SDPA_VARIABLES
from primus_megatron.model.names import adjacent_channels, parameter_path


class MegatronHost(Host):
    adapters: Any
    """Those of the stage that is being built."""
    aliases: dict[Tensor, Tensor] | None = None
    """While a CUDA graph is captured: what the layers get in each parameter's place."""
    calls_modules = True
    """Whether Megatron's linear layers may run, which a CUDA graph cannot capture."""

    def __init__(self, run: Run, config: TransformerConfig, groups: Any) -> None:
        self.config, self.groups = config, groups
        self.loss_into: Callable[..., Any] = linear_cross_entropy_into  # or its CUDA graph
        experiment = run.experiment
        # Recomputing, FSDP and LoRA all say that memory is short.
        short = config.recompute_granularity or experiment.parallel.shard == "weights" or experiment.lora
        selective = config.recompute_granularity == "selective"
        super().__init__(
            **layer_settings(run),
            dtype=config.params_dtype,
            device=torch.device(torch.cuda.current_device()),
            tensor=Group(groups.tp),
            context=Group(groups.cp),
            expert=Group(groups.ep),
            token_groups=[Group(groups.tp), Group(groups.dp_cp)],
            fp8_cache={} if run.plan.layout.micro_batches > 1 and not short else None,
            recomputes={"activation", *(config.recompute_modules or ())} if selective else (),
            stored_adjacent=adjacent_channels(experiment.model),
            hidden_dropout=config.hidden_dropout,
            attention_dropout=config.attention_dropout,
            attention_backend=config.attention_backend.name,
            sdpa_backends=[name for name, variable in SDPA_VARIABLES.items() if os.environ[variable] != "0"],
            overlaps_shared_expert=experiment.native.get("moe_shared_expert_overlap", True),
            fuses_delta_rule_inputs=experiment.native.get("pre_gated_delta_rule_impl") != "unfused",
        )
        if self.attention_backend == "local" and experiment.train.kernels != "stock":
            run.kernel("sdpa", "megatron", "attention_backend is local")
            self._local = DotProductAttention(config, 1, AttnMaskType.causal, "self", pg_collection=groups)
            self.core_attention = self._local_attention

    def _local_attention(self, training: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self._local.train(training)(q, k, v, None)

    def parameter(self, owner: nn.Module, name: str, shape: tuple[int, ...], split: Split) -> Getter:
        if ".lora_" in name:
            adapter = self.adapters.add(name)
            return lambda: self.local(adapter())
        return self.register(owner, parameter_path([name]), shape, split)

    def register(self, owner: nn.Module, path: str, shape: tuple[int, ...], split: Split) -> Getter:
        module, leaf = holder(owner, path, Holder)
        made = self.empty(shape, split)
        vars(made).update(is_rmsnorm_weight=path.endswith("norm.weight") or path == "weight")
        module.register_parameter(leaf, made)
        return lambda: self.local(getattr(module, leaf))

    def empty(self, shape: tuple[int, ...], split: Split) -> nn.Parameter:
        """Marked as Megatron's machinery expects. `build_stage` gives it its value."""
        config, own = self.config, list(shape)
        axis = {"column": 0, "expert_column": 1, "expert_row": 2}.get(split)
        # Each rank finds only its own term of a whole tensor's gradient, so Megatron must sum it over them.
        marks: dict[str, Any] = {
            "sequence_parallel": self.splits_experts if split == "expert" else config.sequence_parallel
        }
        if axis is not None:
            own[axis] //= self.tensor.size
            marks = {"tensor_model_parallel": True, "partition_dim": axis, "partition_stride": 1}
        if split.startswith("expert"):
            # Reduced over the ranks that hold the same experts. It is so on every layout, so that the
            # optimizer in a checkpoint always has the same parts.
            own[0] //= self.expert.size
            marks |= {"allreduce": False}
        device = "cpu" if config.use_cpu_initialization else self.device
        made = nn.Parameter(torch.empty(own, dtype=self.dtype, device=device))
        vars(made).update({"needs_value": True, "sequence_parallel": False} | marks)
        return made

    def buffer(self, owner: nn.Module, name: str, size: int) -> Getter:
        module, leaf = holder(owner, parameter_path([name]), Holder)
        module.register_buffer(leaf, torch.zeros(size, device=self.device))
        return partial(getattr, module, leaf)

    def weights(self, owner: nn.Module, projection: Projection) -> "_Weights":
        return _Weights(self, owner, projection)

    @contextmanager
    def capturing(self, *, whole_step: bool = False) -> Iterator[dict[Tensor, Tensor]]:
        """A replay runs neither Megatron's hooks on the parameters, nor the lookup in the FP8 weight cache. So only
        the graphs of a whole step have such a cache, which their first micro-batch fills."""
        self.aliases, cache = {}, self.fp8_cache
        self.fp8_cache = {} if whole_step and cache is not None else None
        try:
            yield self.aliases
        finally:
            self.aliases, self.fp8_cache = None, cache

    def local(self, parameter: Tensor) -> Tensor:
        if self.aliases is not None:
            return self.aliases.setdefault(
                parameter, parameter.detach().requires_grad_(parameter.requires_grad)
            )
        ensure_params_ready([parameter])  # the module's hook, which waits for the gather, never runs
        return parameter

    def with_buffer(self, parameter: Any) -> tuple[Tensor, Tensor | None]:
        weight = self.local(parameter)
        if self.config.gradient_accumulation_fusion and torch.is_grad_enabled() and weight.requires_grad:
            return AlreadyAdded.apply(weight) if self.aliases is None else weight, parameter.main_grad
        return weight, None

    def gather(self, x: Tensor) -> Tensor:
        if self.config.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(x, group=self.groups.tp)
        return tensor_parallel.copy_to_tensor_model_parallel_region(x, group=self.groups.tp)

    def scatter(self, x: Tensor) -> Tensor:
        if self.config.sequence_parallel:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(x, group=self.groups.tp)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(x, group=self.groups.tp)

    def dropout_rng(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.config.sequence_parallel else get_cuda_rng_tracker().fork()

    def checkpoint(self, part: str, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        if part in self.recomputes and torch.is_grad_enabled():
            return tensor_parallel.checkpoint(function, False, *inputs)
        return function(*inputs)

    def chain(
        self, part: str, make: Callable[..., Any], use: Callable[[Any], Tensor], *inputs: Tensor
    ) -> Tensor:
        if part not in self.recomputes or not torch.is_grad_enabled():
            return use(make(*inputs))
        checkpoint = tensor_parallel.CheckpointWithoutOutput()
        result = use(checkpoint.checkpoint(make, *inputs))
        checkpoint.discard_output_and_register_recompute(result)
        return result


class _Weights:
    """A projection's parts in one tensor: one of Megatron's linears, or a stack of experts."""

    def __init__(self, host: MegatronHost, owner: nn.Module, projection: Projection) -> None:
        self._host, config = host, host.config
        self._module: Any = None
        names, outputs = [f"{name}.weight" for name in projection.parts], sum(projection.parts.values())
        path = parameter_path(names, reordered=projection.order is not None)
        shared = {"config": config, "bias": projection.bias, "tp_group": host.groups.tp}
        writes_stream = projection.split == "row" or path.endswith("experts.down")
        init = config.output_layer_init_method if writes_stream else config.init_method
        if projection.split == "column":
            outputs = outputs if projection.order is None else len(projection.order)
            stride = 2 if "linear_fc1" in path else 1
            self._module = ColumnParallelLinear(
                projection.inputs, outputs, init_method=init, stride=stride, **shared
            )
        elif projection.split == "row":
            self._module = RowParallelLinear(
                projection.inputs,
                outputs,
                init_method=init,
                input_is_parallel=True,
                skip_bias_add=True,
                **shared,
            )
        if projection.sections and host.tensor.size > 1:
            vars(self._module.weight).update(sections=projection.sections)
        if self._module:
            parent, name = holder(owner, path.removesuffix(".weight"), Holder)
            parent.add_module(name, self._module)
        else:
            stack = (projection.experts,) if projection.experts else ()
            host.register(owner, path, (*stack, outputs, projection.inputs), projection.split)
        self._holder, self._leaf = holder(owner, path)
        if projection.split == "expert_column":
            vars(getattr(self._holder, self._leaf)).update(sections=list(projection.parts.values()))
        if projection.experts and projection.bias:
            # Flat, because Megatron exempts from weight decay what has one axis.
            host.register(owner, f"{path}_bias", (projection.experts * outputs,), "expert")
            stacks = self._holder._parameters
            stacks.update({name: stacks.pop(name) for name in list(stacks) if "bias" in name})  # to the end
        if projection.experts and config.perform_initialization:
            weight = getattr(self._holder, self._leaf)
            with get_cuda_rng_tracker().fork(tensor_parallel.get_expert_parallel_rng_tracker_name()):
                weight.data.copy_(init(torch.empty_like(weight, device=host.device)))
            weight.needs_value = False

    @property
    def module(self) -> Any:
        return self._module if self._host.calls_modules and self._host.aliases is None else None

    def matrix(self, *, accumulate: bool = True) -> AbstractContextManager[tuple[Tensor, Tensor | None]]:
        weight = getattr(self._holder, self._leaf)
        return nullcontext(self._host.with_buffer(weight) if accumulate else (self._host.local(weight), None))

    def bias(self) -> Tensor:
        return self._host.local(getattr(self._holder, "bias" if self._module else f"{self._leaf}_bias"))


class Holder(nn.Module):
    def forward(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """FSDP gathers a module's parameters when it is called, so this one runs what it is given."""
        return function(*args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # An expert bias moves in steps that bf16 would round away, so it is left out of the model's cast.
        buffers, self._buffers = self._buffers, {}
        super()._apply(fn, recurse)
        self._buffers = buffers
        return self


class AlreadyAdded(torch.autograd.Function):
    """Megatron's hook must still fire, to start the reduction. It gets a placeholder, and is told not to add it."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.weight = weight
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, nothing: None) -> Tensor:
        ctx.weight.grad_added_to_main_grad = True
        return torch.empty_like(ctx.weight)
