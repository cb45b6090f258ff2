"""Splitting an expert layer over the expert, tensor and context ranks.

Tensor-parallel ranks all route the same tokens through their own slice of each expert. Every gradient
inside the layer is then one term of a sum, which is taken once, at the layer's input and at the router's
weight. TorchTitan's plans also sum at the experts' input, so that step of theirs is left out.
"""

from typing import Any

from torch.distributed.tensor import Partial, Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInputOutput,
    RowwiseParallel,
    parallelize_module,
)
from torchtitan.distributed.expert_parallel import ExpertParallel, ExpertTensorParallel, TensorParallel

from primus_titan.model.experts import Mixture


class _ByWidth(TensorParallel):
    def _prepare_input_fn(self, module: Any, inputs: Any, mesh: Any) -> Any:
        return inputs


class _ByExpertAndWidth(ExpertTensorParallel):
    def _token_dispatch(self, module: Any, inputs: Any, mesh: Any) -> Any:
        return ExpertParallel._token_dispatch(self, module, inputs, mesh["ep"])


def split_experts(layer: Mixture, dims: Any) -> None:
    layer.context = dims.get_optional_mesh("cp")
    if not dims.tp_enabled:
        if dims.ep_enabled:
            parallelize_module(layer.experts, dims.get_mesh("ep"), ExpertParallel())
        return
    mesh = dims.get_mesh("tp")
    whole_rows = PrepareModuleInputOutput(
        input_layouts=Shard(1),
        desired_input_layouts=Replicate(),
        output_layouts=Partial(),
        desired_output_layouts=Shard(1),
    )
    parallelize_module(layer, mesh, whole_rows)
    distribute_module(layer.router.gate, mesh)
    if layer.shared_experts:
        plan = {"w1": ColwiseParallel(), "w2": RowwiseParallel(), "w3": ColwiseParallel()}
        parallelize_module(layer.shared_experts, mesh, plan)
    if dims.ep_enabled:
        parallelize_module(layer.experts, dims.get_mesh(["ep", "etp"]), _ByExpertAndWidth())
    else:
        parallelize_module(layer.experts, mesh, _ByWidth())
