"""The mixture-of-experts block. Tensor ranks each route their own part of the sequence through whole experts."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from primus_kernels import (
    MoePlan,
    has_fp8_experts,
    moe_experts,
    moe_mlp,
    moe_permute,
    moe_plan,
    moe_reorder_chunks,
    moe_unpermute,
)
from primus_kernels.layers.exchange import Exchange
from primus_kernels.layers.host import Scope
from primus_kernels.layers.linear import GroupedLinear
from primus_kernels.layers.micro_batch import MicroBatch
from primus_kernels.layers.mlp import ACTIVATIONS, first_projections
from primus_kernels.layers.moe_branches import Branches
from primus_kernels.layers.router import Router

_GPT_OSS_SLOPE = 1.702


class MoE:
    def __init__(
        self, scope: Scope, *, router: Any, width: int, shared_expert: Any, shared_gate: bool,
        weigh_inputs: bool, linear_bias: bool, swiglu_limit: float | None, activation: str,
        latent_size: int | None, branch_norms: bool,
    ) -> None:  # fmt: skip
        host = self._host = scope.host
        self._weigh_inputs, self._limit, hidden = weigh_inputs, swiglu_limit, host.hidden_size
        self._shared_gate = scope.parameter("shared_expert_gate.weight", 1, hidden) if shared_gate else None
        self.router = Router(scope / "gate", **vars(router))
        stack, options = scope / "experts", {"experts": router.experts, "bias": linear_bias}
        first, outer = first_projections(width, activation), latent_size or hidden
        name = "gate_up_proj" if "gate_proj" in first else "up_proj"
        self._gate_up = GroupedLinear(stack, name, first, outer, **options)
        self._down = GroupedLinear(stack, "down_proj", {"down_proj": outer}, width, **options)
        self._activation = ACTIVATIONS[activation]
        self._fused = activation == "swiglu" and not (swiglu_limit or linear_bias or self._down.adapter)
        self._branches = Branches(scope, router.experts, shared_expert, latent_size, branch_norms)
        self._shared = self._branches.shared if shared_expert else None
        self._in_one_op = self._fused and host.expert.size == 1 and not weigh_inputs
        kernel = host.impl != "reference" and has_fp8_experts(host.device, host.dtype, outer, width)
        self._fp8 = host.fp8 and self._in_one_op and kernel
        if host.fp8 and not self._fp8:
            reason = "FP8 experts need Hopper's kernels, plain SwiGLU experts, and no expert parallelism"
            host.report("experts", "bf16", reason)

    def __call__(self, x: Tensor, batch: MicroBatch) -> Tensor:
        impl, (weights, chosen) = self._host.impl, self._branches.route(self.router, x, batch)
        routed = self._branches.before_experts(x)
        plan = moe_plan(chosen, self.router.experts, impl=impl)
        output, shared = self._routed(routed.flatten(0, 1), plan, weights, x)
        output = self._branches.after_experts(output.view_as(routed))
        if not self._shared:
            return output
        shared = self._shared(x) if shared is None else shared
        if not self._shared_gate:
            return output + shared
        return torch.addcmul(output, shared, linear(x, self._shared_gate()).sigmoid())

    def _routed(
        self, tokens: Tensor, plan: MoePlan, weights: Tensor, x: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        host, impl = self._host, self._host.impl
        if self._in_one_op:
            cache = host.fp8_cache if torch.is_grad_enabled() else None
            with self._matrices() as (gate_up, down, buffers):
                options: dict[str, Any] = {"weight_grads": buffers, "fp8": self._fp8, "weight_cache": cache}
                return moe_mlp(tokens, plan, weights, gate_up, down, **options, impl=impl), None
        rows = moe_permute(tokens, plan, impl=impl)
        if self._weigh_inputs:
            by_row = weights.new_zeros(len(rows)).index_put((plan.rows.flatten().long(),), weights.flatten())
            rows = rows * by_row[:, None].to(rows.dtype)
        if host.expert.size == 1:
            rows, shared = self._experts(rows, plan.offsets), None
        else:
            rows, shared = self._dispatched(rows, plan.tokens_per_expert, x)
        return moe_unpermute(rows, plan, None if self._weigh_inputs else weights, impl=impl), shared

    @contextmanager
    def _matrices(self) -> Iterator[tuple[Tensor, Tensor, tuple[Tensor, Tensor] | None]]:
        with (
            self._gate_up.weights.matrix() as (gate_up, first),
            self._down.weights.matrix() as (down, second),
        ):
            yield gate_up, down, None if first is None or second is None else (first, second)

    def _dispatched(self, rows: Tensor, counts: Tensor, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The rows, back from the ranks that hold their experts, and the shared expert's output if it ran meanwhile."""
        group, impl = self._host.expert, self._host.impl
        arriving = torch.empty_like(counts)
        torch.distributed.all_to_all_single(arriving, counts, group=group.handle)
        by_rank = arriving.view(group.size, -1)
        # The layer's one wait for the GPU: an all-to-all takes its sizes from the host.
        sent, received = torch.stack([counts.view_as(by_rank).sum(1), by_rank.sum(1)]).tolist()
        order = torch.arange(len(arriving), device=arriving.device).view_as(by_rank).T.flatten()
        out, back = Exchange(group.handle, sent, received), Exchange(group.handle, received, sent)
        link = out.start(rows)
        shared = self._shared(x) if self._shared and self._host.overlaps_shared_expert else None
        rows = moe_reorder_chunks(out.finish(link), arriving, order, impl=impl)
        rows = self._experts(rows, by_rank.sum(0).cumsum(0, dtype=torch.int32))
        return back.finish(
            back.start(moe_reorder_chunks(rows, arriving, order, inverse=True, impl=impl))
        ), shared

    def _experts(self, rows: Tensor, offsets: Tensor) -> Tensor:
        impl, limit = self._host.impl, self._limit
        if self._fused:
            with self._matrices() as (gate_up, down, buffers):
                return moe_experts(rows, gate_up, down, offsets, weight_grads=buffers, impl=impl)
        inner = self._gate_up(rows, offsets)
        if not limit:
            return self._down(self._activation(inner, impl=impl), offsets)
        gate, up = inner.chunk(2, -1)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + 1
        return self._down(gate * (gate * _GPT_OSS_SLOPE).sigmoid() * up, offsets)
