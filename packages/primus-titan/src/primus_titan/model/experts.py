"""TorchTitan's mixture of experts, with the balance loss that it lacks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torchtitan.models.moe import FeedForward, MoE, MoEArgs

from primus_core.backend import Model
from primus_kernels import moe_route
from primus_titan.model.shards import Impl, local

type Routing = tuple[Tensor, Tensor, Tensor]
"""Each token's weights, its experts, and every expert's share of its scores."""


class Mixture(MoE):
    impl: Impl = "reference"
    context: DeviceMesh | None = None
    """The ranks that hold the other tokens of each row."""
    row_weight = 0.0
    """What one row's balance loss counts for in the step's gradient."""
    load: Tensor
    imbalance: Tensor

    def __init__(self, model: Model) -> None:
        assert model.moe
        moe = model.moe
        grouped = moe.top_groups < moe.groups
        args = MoEArgs(
            num_experts=moe.experts,
            num_shared_experts=0,
            score_func=moe.score,
            route_norm=moe.normalize,
            route_scale=moe.scale,
            gate_bias=moe.linear_bias,
            score_before_experts=moe.weigh_inputs,
            top_k=moe.top_k,
            num_expert_groups=moe.groups if grouped else None,
            num_limited_groups=moe.top_groups if grouped else None,
            load_balance_coeff=1.0 if moe.expert_bias else None,  # only to get the buffer
        )
        super().__init__(args, model.hidden_size, moe.ffn_hidden_size)
        self.settings = moe
        self.experts.limit = moe.swiglu_limit
        for name, weight in list(self.experts.named_parameters()):
            bias = nn.Parameter(torch.empty(weight.shape[:2])) if moe.linear_bias else None
            self.experts.register_parameter(f"{name}_bias", bias)
        if moe.shared_ffn_hidden_size:
            self.shared_experts = FeedForward(model.hidden_size, moe.shared_ffn_hidden_size)
        # Since the last step: the tokens of each expert, and the sum of the rows' balance losses.
        self.register_buffer("load", torch.zeros(moe.experts, dtype=torch.int64), persistent=False)
        self.register_buffer("imbalance", torch.zeros(()), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = local(x)
        output, (_, experts, shares) = self.mix(x)
        if not torch.is_grad_enabled():
            return output
        chosen = experts.view(len(x), -1)
        counts = chosen.new_zeros(len(x), self.settings.experts).scatter_add_(
            1, chosen, torch.ones_like(chosen)
        )
        loss = self._balance_loss(counts, shares.view(len(x), -1, self.settings.experts))
        if torch._C._current_graph_task_id() == -1:  # otherwise the layer is being recomputed
            self.load += counts.sum(0)
            self.imbalance += loss.detach()
        weight = self.settings.balance_loss * self.row_weight
        return _with_loss(output, loss, weight) if weight else output

    def mix(self, x: Tensor) -> tuple[Tensor, Routing]:
        # Its grouped matmul would round fp32 to bf16.
        self.experts.use_grouped_mm = x.is_cuda and x.dtype == torch.bfloat16
        # TorchTitan's router keeps its scores to itself, so they are worked out again.
        return super().forward(x), self.route(x.flatten(0, 1))

    def route(self, tokens: Tensor) -> Routing:
        moe = self.settings
        logits = nn.functional.linear(
            tokens.float(), *(local(each).float() for each in self.router.gate.parameters())
        )
        if moe.force_balance:
            logits = logits + (torch.randn_like(logits) - logits).detach()
        return moe_route(
            logits,
            moe.top_k,
            score=moe.score,
            normalize=moe.normalize,
            scale=moe.scale,
            expert_bias=self.expert_bias,
            num_groups=moe.groups,
            top_groups=moe.top_groups,
            group_top_k=min(2, moe.experts // moe.groups) if moe.expert_bias else 1,
            impl=self.impl,
        )

    def _balance_loss(self, counts: Tensor, shares: Tensor) -> Tensor:
        """For each row, experts * sum(fraction of the choices * mean share), which is 1 when they are even."""
        tokens = shares.size(1)
        if self.context is not None:
            counts, tokens = counts.clone(), tokens * self.context.size()
            dist.all_reduce(counts, group=self.context.get_group())
        return (counts * shares.sum(1)).sum() * (self.settings.experts / (self.settings.top_k * tokens**2))


class _WithLoss(torch.autograd.Function):
    """Passes `output` on, and takes `weight * loss` along in its backward pass, on whichever stage that is."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, loss: Tensor, weight: float) -> Tensor:
        ctx.weight = weight
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, gradient.new_full((), ctx.weight, dtype=torch.float32), None


_with_loss: Callable[..., Tensor] = _WithLoss.apply
