"""The mixture-of-experts block, on Megatron's expert-parallel groups.

Experts are never split by tensor parallelism: each rank routes its own part of the sequence.
"""

from copy import copy
from typing import Any

import torch
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.tensor_parallel import (
    all_to_all,
    get_cuda_rng_tracker,
    get_expert_parallel_rng_tracker_name,
)
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.utils import nvtx_range_pop, nvtx_range_push
from torch import Tensor
from torch.nn.functional import linear

from primus_core.backend import Model
from primus_kernels import moe_experts, moe_permute, moe_plan, moe_reorder_chunks, moe_unpermute, swiglu
from primus_megatron.model.exchange import Exchange
from primus_megatron.model.kernels import kernel_impl
from primus_megatron.model.layer import GatedMLP
from primus_megatron.model.low_rank import grouped_linear
from primus_megatron.model.main_grad import with_buffers
from primus_megatron.model.parameters import parameter
from primus_megatron.model.router import Router

_GPT_OSS_SLOPE = 1.702


class ExpertBlock(MegatronModule):
    def __init__(
        self,
        model: Model,
        linears: MLPSubmodules,
        config: TransformerConfig,
        pg_collection: Any,
        **unused: Any,
    ) -> None:
        super().__init__(config)
        assert model.moe
        self.moe, self.tp_group, self.ep_group = model.moe, pg_collection.tp, pg_collection.ep
        self.router = Router(model, config, pg_collection)
        self.experts = _Experts(model, config, pg_collection)
        self.shared_experts = None
        if width := self.moe.shared_ffn_hidden_size:
            narrow = copy(config)
            narrow.ffn_hidden_size = width
            self.shared_experts = GatedMLP.as_mlp_submodule(linears, narrow, pg_collection, False)
        self.shared_gate = parameter(config, 1, config.hidden_size) if self.moe.shared_gate else None

    def forward(
        self, hidden_states: Tensor, packed_seq_params: Any = None, **unused: Any
    ) -> tuple[Tensor, None]:
        impl, tokens = kernel_impl(), hidden_states.flatten(0, 1)
        weights, chosen = self.router(hidden_states, packed_seq_params.owners if packed_seq_params else None)
        plan = moe_plan(chosen, self.moe.experts, impl=impl)
        rows = moe_permute(tokens, plan, impl=impl)
        if self.moe.weigh_inputs:
            by_row = weights.new_zeros(len(rows)).index_put((plan.rows.flatten().long(),), weights.flatten())
            rows = rows * by_row[:, None].to(rows.dtype)
        if self.ep_group.size() == 1:
            rows, shared = self.experts(rows, plan.offsets), None
        else:
            rows, shared = self._exchanged(rows, plan.tokens_per_expert, hidden_states)
        output = moe_unpermute(rows, plan, None if self.moe.weigh_inputs else weights, impl=impl).view_as(
            hidden_states
        )
        if self.shared_experts is None:
            return output, None
        if shared is None:
            shared = self._shared(hidden_states)
        if self.shared_gate is None:
            return output + shared, None
        return torch.addcmul(output, shared, linear(hidden_states, self.shared_gate).sigmoid()), None

    def _shared(self, hidden_states: Tensor) -> Tensor:
        assert self.shared_experts
        nvtx_range_push("shared_experts")
        output: Tensor = self.shared_experts(hidden_states)[0]
        nvtx_range_pop("shared_experts")
        return output

    def _exchanged(self, rows: Tensor, counts: Tensor, hidden_states: Tensor) -> tuple[Tensor, Tensor | None]:
        """The rows, back from the ranks that hold their experts, and the shared expert's output if it ran meanwhile."""
        group, impl = self.ep_group, kernel_impl()
        arriving = torch.empty_like(counts)
        torch.distributed.all_to_all_single(arriving, counts, group=group)
        by_rank = arriving.view(group.size(), -1)
        # The layer's one wait for the GPU: an all-to-all takes its sizes from the host.
        sent, received = torch.stack([counts.view_as(by_rank).sum(1), by_rank.sum(1)]).tolist()
        order = torch.arange(len(arriving), device=arriving.device).view_as(by_rank).T.flatten()
        exchange = Exchange(group, sent, received)
        link = exchange.start(rows)
        shared = self._shared(hidden_states) if self.config.moe_shared_expert_overlap else None
        rows = moe_reorder_chunks(exchange.finish(link), arriving, order, impl=impl)
        rows = self.experts(rows, by_rank.sum(0).cumsum(0, dtype=torch.int32))
        rows = moe_reorder_chunks(rows, arriving, order, inverse=True, impl=impl)
        return all_to_all(group, rows, sent, received), shared


class _Experts(MegatronModule):
    """This rank's experts, stacked along the first axis."""

    def __init__(self, model: Model, config: TransformerConfig, pg_collection: Any) -> None:
        super().__init__(config)
        assert model.moe
        self.moe, self.ep_group, self.replicas = model.moe, pg_collection.ep, pg_collection.expt_dp
        count, hidden, inner = (
            self.moe.experts // self.ep_group.size(),
            model.hidden_size,
            self.moe.ffn_hidden_size,
        )
        # `allreduce=False` has Megatron reduce these over the ranks that hold the same experts.
        # It is set on every layout, so that the optimizer in a checkpoint always has the same parts.
        marks = {"allreduce": False, "sequence_parallel": False, "needs_value": False}
        self.gate_up = parameter(config, count, 2 * inner, hidden, **marks)
        self.down = parameter(config, count, hidden, inner, **marks)
        # Flat, because Megatron exempts from weight decay what has one axis.
        self.gate_up_bias = parameter(config, count * 2 * inner, **marks) if self.moe.linear_bias else None
        self.down_bias = parameter(config, count * hidden, **marks) if self.moe.linear_bias else None
        if config.perform_initialization:
            with get_cuda_rng_tracker().fork(get_expert_parallel_rng_tracker_name()), torch.no_grad():
                for weight, init in (
                    (self.gate_up, config.init_method),
                    (self.down, config.output_layer_init_method),
                ):
                    weight.copy_(init(torch.empty_like(weight, device=torch.cuda.current_device())))
                for bias in (self.gate_up_bias, self.down_bias):
                    if bias is not None:
                        bias.zero_()

    def forward(self, rows: Tensor, offsets: Tensor) -> Tensor:
        limit = self.moe.swiglu_limit
        if not (limit or self.moe.linear_bias or hasattr(self.down, "adapter")):
            (gate_up, down), buffers = with_buffers(self.config, self.gate_up, self.down)
            return moe_experts(rows, gate_up, down, offsets, weight_grads=buffers, impl=kernel_impl())
        inner = _biased_product(rows, self.gate_up, self.gate_up_bias, offsets)
        if limit:
            gate, up = inner.chunk(2, -1)
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + 1
            inner = gate * (gate * _GPT_OSS_SLOPE).sigmoid() * up
        else:
            inner = swiglu(inner, impl=kernel_impl())
        return _biased_product(inner, self.down, self.down_bias, offsets)

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None
    ) -> dict[str, Any]:
        share, replica = (0, self.ep_group.rank(), self.ep_group.size()), (0, 0, self.replicas.rank())
        return {
            prefix + name: ShardedTensor.from_rank_offsets(prefix + name, weight, share, replica_id=replica)
            for name, weight in self.named_parameters()
        }


def _biased_product(rows: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor) -> Tensor:
    product = grouped_linear(rows, weight, offsets)
    if hasattr(weight, "adapter"):
        product = product + weight.adapter.change(rows, offsets)
    if bias is None:
        return product
    experts = torch.bucketize(torch.arange(len(rows), device=rows.device), offsets, right=True)
    # An embedding's backward sorts its rows, so it adds them in the same order every time.
    return product + torch.nn.functional.embedding(experts, bias.view(len(weight), -1))
