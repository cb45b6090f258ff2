"""The shared layers in the form that Megatron's `TransformerBlock` builds, calls and saves."""

from dataclasses import dataclass
from typing import Any

from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.utils import apply_prefix_mapping
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.mlp import apply_swiglu_sharded_factory
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from megatron.core.utils import make_viewless_tensor
from torch import Tensor, nn

from primus_kernels.layers.host import Scope
from primus_kernels.layers.layer import Layer, Stream
from primus_kernels.layers.norm import RMSNorm
from primus_megatron.model.host import MegatronHost
from primus_megatron.model.names import STORED_AS
from primus_megatron.model.shard_rows import by_sections


@dataclass
class WithMicroBatch(PackedSeqParams):
    """Megatron hands this to every layer, also when it recomputes one."""

    batch: Any = None


class MegatronLayer(Layer):
    host: MegatronHost
    supports_hybrid_recompute_kwargs = True  # it is then called as a `TransformerLayer` is

    def __init__(
        self, host: MegatronHost, specs: Any, layer_number: int, vp_stage: int | None, **unused: Any
    ) -> None:
        """`layer_number` counts from 1 within the stage."""
        self.layer_number = layer_number + get_transformer_layer_offset(
            host.config, vp_stage, host.groups.pp.rank()
        )
        super().__init__(host, self.layer_number - 1, **vars(specs[self.layer_number - 1]))
        self.config = host.config

    def forward(self, stream: Stream, *, packed_seq_params: WithMicroBatch, **unused: Any) -> Any:  # type: ignore[override]
        output = super().forward(stream, packed_seq_params.batch)
        if isinstance(output, Tensor):
            output = make_viewless_tensor(output, requires_grad=output.requires_grad, keep_graph=True)
        return output, None

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: Any) -> dict[str, Any]:
        groups, replicas, state = self.host.groups, metadata["dp_cp_group"], self.state_dict(keep_vars=True)
        split = {name: each for name, each in state.items() if getattr(each, "tensor_model_parallel", False)}
        axes = {name: each.partition_dim for name, each in split.items()}
        sharded = make_sharded_tensors_for_checkpoint(
            state, prefix, axes, tp_group=groups.tp, dp_cp_group=replicas
        )
        for name, tensor in state.items():
            key = prefix + name
            if name.startswith("mlp.experts."):
                sharded[key] = expert_shard(key, tensor, groups)
            if sections := getattr(tensor, "sections", None):
                sharded[key] = by_sections(sharded[key], sections, tensor.partition_dim, groups.tp)
            elif name.endswith("linear_fc1.weight"):
                sharded[key] = apply_swiglu_sharded_factory(
                    sharded[key], (), tp_group=groups.tp, dp_group=replicas
                )
        apply_prefix_mapping(sharded, {prefix + path: prefix + key for path, key in STORED_AS.items()})
        return sharded


def expert_shard(key: str, tensor: Tensor, groups: Any) -> ShardedTensor:
    shares, copy = [(0, groups.ep.rank(), groups.ep.size())], groups.expt_tp.rank()
    if axis := getattr(tensor, "partition_dim", 0) * getattr(tensor, "tensor_model_parallel", False):
        shares, copy = [*shares, (axis, groups.expt_tp.rank(), groups.expt_tp.size())], 0
    return ShardedTensor.from_rank_offsets(key, tensor, *shares, replica_id=(0, copy, groups.expt_dp.rank()))


class FinalNorm(nn.Module):
    def __init__(self, host: MegatronHost, **unused: Any) -> None:
        super().__init__()
        self._norm = RMSNorm(Scope(host, self, ""))

    def forward(self, x: Tensor) -> Tensor:
        return self._norm(x)
