"""The expert layer on our kernels. TorchTitan's hooks around `experts` still carry rows between ranks."""

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, linear, silu
from torchtitan.models.moe.moe import GroupedExperts

from primus_kernels import moe_experts, moe_permute, moe_plan, moe_unpermute
from primus_titan.model.experts import Mixture, Routing
from primus_titan.model.shards import Impl, local


class TunedMixture(Mixture):
    def mix(self, x: Tensor) -> tuple[Tensor, Routing]:
        """Under tensor parallelism, the output is this rank's term of a sum."""
        tokens = x.flatten(0, 1)
        routing = weights, experts, _ = self.route(tokens)
        if self.settings.weigh_inputs:  # each choice is then routed as a token of its own
            weighed = (tokens[:, None] * weights[..., None]).to(x.dtype).flatten(0, 1)
            output = self._routed(weighed, experts.view(-1, 1), None).view(*weights.shape, -1).sum(1)
        else:
            output = self._routed(tokens, experts, weights)
        if shared := self.shared_experts:
            gate, down, up = (local(each.weight) for each in (shared.w1, shared.w2, shared.w3))
            output = output + linear(silu(linear(tokens, gate)) * linear(tokens, up), down)
        return output.view_as(x), routing

    def _routed(self, tokens: Tensor, experts: Tensor, weights: Tensor | None) -> Tensor:
        plan = moe_plan(experts, self.settings.experts, impl=self.impl)
        rows = self.experts(moe_permute(tokens, plan, impl=self.impl), plan.tokens_per_expert)
        return moe_unpermute(rows, plan, weights, impl=self.impl)


class TunedExperts(GroupedExperts):
    impl: Impl
    limit: float | None

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        offsets = counts.cumsum(0, dtype=torch.int32)
        if self.limit is None and self.w1_bias is None:
            gate_up = torch.cat([local(self.w1), local(self.w3)], 1)
            return moe_experts(rows, gate_up, local(self.w2), offsets, impl=self.impl)
        # Rows of padding go to the last expert, because a grouped matmul leaves those of none unwritten.
        offsets[-1] = len(rows)
        owners = torch.searchsorted(offsets, torch.arange(len(rows), device=rows.device), right=True)

        def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            y = grouped_mm(x, local(weight).mT, offs=offsets)
            # Gathered in fp32, so that the rows' gradients also add up in it.
            return y if bias is None else y + local(bias).float()[owners].to(y.dtype)

        gate, up = project(rows, self.w1, self.w1_bias), project(rows, self.w3, self.w3_bias)
        return project(self._activate(gate, up), self.w2, self.w2_bias)

    def _activate(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.limit is None:
            return silu(gate) * up
        gate = gate.clamp(max=self.limit)
        return gate * (1.702 * gate).sigmoid() * (up.clamp(-self.limit, self.limit) + 1)
