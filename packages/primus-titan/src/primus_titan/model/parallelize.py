"""Splitting a model or a stage over the ranks, with TorchTitan's own plans wherever they fit."""

import warnings
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torchtitan.config import TORCH_DTYPE_MAP
from torchtitan.distributed import ParallelDims
from torchtitan.distributed.activation_checkpoint import apply_ac
from torchtitan.models.llama4.infra import parallelize as plans

from primus_titan.model.context import GatheredAttention
from primus_titan.model.decoder import Decoder
from primus_titan.model.expert_layout import split_experts


class Dims(ParallelDims):
    """Puts every layout through FSDP, with groups of one rank where nothing is to be split.

    Without FSDP, TorchTitan trains in fp32 whatever the precision under tensor or pipeline parallelism, and
    its DDP divides the gradients by the number of ranks once too often.
    """

    fsdp_enabled = True

    def _mesh_exist(self, name: str, degree: int) -> bool:
        return name == "fsdp" or bool(super()._mesh_exist(name, degree))


def parallelize(model: Decoder, dims: Dims, job_config: Any) -> Decoder:
    if dims.tp_enabled:
        _split_layers(model, dims)
    for layer in model.layers.values():
        if dims.cp_enabled:
            layer.attention.inner_attention = GatheredAttention(dims.get_mesh("cp"))
        if layer.moe_enabled:
            split_experts(layer.moe, dims)
    compiled = job_config.compile.enable and "model" in job_config.compile.components
    if job_config.activation_checkpoint.mode != "none":
        kept = plans._op_sac_save_list
        apply_ac(
            model, job_config.activation_checkpoint, model_compile_enabled=compiled, op_sac_save_list=kept
        )
    if compiled:
        plans.apply_compile(model, job_config.compile, dims.ep_enabled)
    _shard(model, dims, job_config)
    return model


def fsdp_units(parts: list[Decoder]) -> list[FSDPModule]:
    return [module for part in parts for module in part.modules() if isinstance(module, FSDPModule)]


def _split_layers(model: Decoder, dims: Dims) -> None:
    mesh = dims.get_mesh("tp")
    with warnings.catch_warnings(action="ignore"):  # the plan names modules that a stage may not hold
        plans.apply_non_moe_tp(model, mesh, loss_parallel=True, enable_float8_tensorwise_tp=False)
    for attention in (layer.attention for layer in model.layers.values()):
        if model.description.qk_norm:
            by_head = SequenceParallel(sequence_dim=2, use_local_output=True)
            parallelize_module(attention, mesh, {"q_norm": by_head, "k_norm": by_head})
        if model.description.attention_sinks:
            attention.sinks = nn.Parameter(distribute_tensor(attention.sinks, mesh, [Shard(0)]))


def _shard(model: Decoder, dims: Dims, job_config: Any) -> None:
    """As TorchTitan does, except that the head stays with the root, where the loss can reach it."""
    replicas = ["dp_replicate"] if dims.dp_replicate_enabled else []
    reshard = job_config.parallelism.fsdp_reshard_after_forward != "never"
    policy = MixedPrecisionPolicy(
        param_dtype=TORCH_DTYPE_MAP[job_config.training.mixed_precision_param],
        reduce_dtype=TORCH_DTYPE_MAP[job_config.training.mixed_precision_reduce],
        cast_forward_inputs=False,  # the rotary frequencies must stay in fp32
    )
    options: dict[str, Any] = {"mp_policy": policy, "reshard_after_forward": reshard}
    mesh = dims.get_mesh([*replicas, "fsdp"])
    units = list(model.layers.values())
    if model.tok_embeddings is not None and not model.description.tie_embeddings:
        units.append(model.tok_embeddings)
    for unit in units:
        if dims.ep_enabled and getattr(unit, "moe_enabled", False):
            experts, sparse = unit.moe.experts, dims.get_mesh([*replicas, "efsdp"])
            # With fewer experts than ranks, each expert is cut.
            cut = Shard(int(experts.num_experts < dims.ep * sparse["efsdp"].size()))
            fully_shard(experts, mesh=sparse, shard_placement_fn=lambda _, cut=cut: cut, **options)  # type: ignore[misc]
        fully_shard(unit, mesh=mesh, **options)
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    for unit in fsdp_units([model]):
        # The loss is already divided by the tokens of all ranks. Only NCCL has a sum with a factor.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
