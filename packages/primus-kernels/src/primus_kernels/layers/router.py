"""Choosing each token's experts, and keeping their load even."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from primus_kernels import moe_route
from primus_kernels.layers.host import Host, Scope
from primus_kernels.layers.micro_batch import MicroBatch, Owners


class _Load(NamedTuple):
    """What this rank saw of one micro-batch."""

    tokens: Tensor
    """For each expert."""
    loss: Tensor
    weight: float
    """What the loss is summed over: rows, or in fine-tuning the trained tokens."""
    token_weights: Tensor | float
    """Each token's share of that."""
    z_loss: Tensor | None = None


class Router:
    def __init__(
        self, scope: Scope, *, experts: int, top_k: int, score: Literal["softmax", "sigmoid"], normalize: bool,
        scale: float, groups: int, top_groups: int, expert_bias: bool, bias_update_rate: float,
        balance_loss: float, z_loss: float, force_balance: bool, softcap: float | None, linear_bias: bool,
    ) -> None:  # fmt: skip
        host = self._host = scope.host
        self.experts, self._top_k, self._softcap = experts, top_k, softcap
        self._balance_loss, self._z_loss, self._force_balance = balance_loss, z_loss, force_balance
        self._layer = int(scope.prefix.split(".")[2])
        self._weight = scope.parameter("weight", experts, host.hidden_size)
        self._bias = scope.parameter("bias", experts) if linear_bias else None
        name = f"{scope.prefix}e_score_correction_bias"
        self._expert_bias = host.buffer(scope.owner, name, experts) if expert_bias else None
        self._bias_update_rate = bias_update_rate if expert_bias and not host.lora else 0.0
        self._route = partial(
            moe_route,
            score=score,
            normalize=normalize,
            scale=scale,
            num_groups=groups,
            top_groups=top_groups,
            group_top_k=min(2, experts // groups) if expert_bias else 1,
            impl=host.impl,
        )
        self.loads: dict[MicroBatch, _Load] = {}  # by micro-batch, so that a recomputed one counts once

    def __call__(self, x: Tensor, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """The weights and experts of each token, both [tokens, top_k]. The weights carry the router's losses."""
        logits = _Logits.apply(x.flatten(0, 1), self._weight()).unflatten(0, x.shape[:2])
        if self._bias:
            logits = logits + self._bias()
        if self._softcap:
            logits = self._softcap * (logits / self._softcap).tanh()
        if self._force_balance:
            logits = logits - logits.detach() + torch.randn_like(logits)
        bias = self._expert_bias() if self._expert_bias else None
        weights, chosen, shares = self._route(logits, self._top_k, expert_bias=bias)
        if torch.is_grad_enabled():
            owners = batch.owners
            load, factor = self._by_sample(chosen, shares, owners) if owners else self._by_row(chosen, shares)
            if self._z_loss:
                z_loss = (logits.logsumexp(-1).square() * load.token_weights).sum()
                weights = _WithLoss.apply(weights, z_loss, self._z_loss * factor)
                load = load._replace(z_loss=z_loss.detach())
            self.loads[batch] = load._replace(loss=load.loss.detach())
            weights = _WithLoss.apply(weights, load.loss, self._balance_loss * factor)
        return weights.flatten(0, 1), chosen.flatten(0, 1)

    def _by_row(self, chosen: Tensor, shares: Tensor) -> tuple[_Load, float]:
        """A row's loss is `experts * sum(share of its picks * its mean score)`, which is 1 for an even load."""
        picks, ranks = chosen.transpose(0, 1).flatten(1), self._host.tensor.size * self._host.context.size
        counts = picks.new_zeros(len(picks), self.experts).scatter_add_(1, picks, torch.ones_like(picks))
        own, length = counts.sum(0), len(chosen) * ranks
        loss = (self._over_row(counts) * shares.sum(0)).sum() * (self.experts / self._top_k / length**2)
        # Gradients are divided by the step's tokens later, so a row weighs as much as its length.
        return _Load(own, loss, len(picks) / ranks, 1 / length), length

    def _by_sample(self, chosen: Tensor, shares: Tensor, owners: Owners) -> tuple[_Load, float]:
        """The same for each sample, which weighs as much as it does in the loss. Padding counts for nothing."""
        picks, weights = (
            (owners.of_token[..., None] * self.experts + chosen).flatten(),
            owners.weights[:, None],
        )
        counts = picks.new_zeros(len(weights) * self.experts).scatter_add_(0, picks, torch.ones_like(picks))
        counts, ranks = counts.view(-1, self.experts), self._host.tensor.size * self._host.context.size
        own = (counts * (weights > 0)).sum(0)
        by_token = (self._over_row(counts) * weights)[owners.of_token]
        loss = (by_token * shares).sum() * (self.experts / self._top_k)
        token_weights = by_token.sum(-1) / self._top_k if self._z_loss else 0
        return _Load(own, loss, owners.trained / ranks, token_weights), 1

    def _over_row(self, counts: Tensor) -> Tensor:
        for group in (self._host.tensor, self._host.context):
            group.all_reduce_(counts)
        return counts


def expert_loads(routers: Sequence[Router]) -> dict[int, list[int]]:
    """Each expert's tokens in the step, by layer. Every rank calls this, before `finish_balancing`."""
    own = {
        each._layer: torch.stack([load.tokens for load in each.loads.values()]).sum(0).tolist()
        for each in routers
    }
    ranks: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(ranks, own)
    layers = {layer for rank in ranks for layer in rank}
    return {
        layer: torch.tensor([rank[layer] for rank in ranks if layer in rank]).sum(0).tolist()
        for layer in layers
    }


@torch.no_grad()
def finish_balancing(host: Host, routers: Sequence[Router], *, z_loss: bool) -> dict[str, Tensor]:
    """Move the expert biases after a step, and return its losses before their weights. Every rank calls this."""
    loads = [load for router in routers for load in router.loads.values()]
    totals = torch.zeros(3, device=host.device)
    totals[1].fill_(sum(load.weight for load in loads))  # a copy from the host would wait for the GPU
    if loads:
        totals[0] = torch.stack([load.loss for load in loads]).sum()
    if z_losses := [load.z_loss for load in loads if load.z_loss is not None]:
        totals[2] = torch.stack(z_losses).sum()
    torch.distributed.all_reduce(totals)
    if moved := [router for router in routers if router._bias_update_rate]:
        tokens = torch.stack(
            [torch.stack([load.tokens for load in each.loads.values()]).sum(0) for each in moved]
        )
        for group in host.token_groups:
            group.all_reduce_(tokens)
        directions = (tokens.sum(1, keepdim=True) - tokens * tokens.size(1)).sign()
        for router, direction in zip(moved, directions, strict=True):
            assert router._expert_bias
            router._expert_bias().add_(direction * router._bias_update_rate)
    for router in routers:
        router.loads.clear()
    means = totals / totals[1]
    return {"balance_loss": means[0]} | ({"router_z_loss": means[2]} if z_loss else {})


class _Logits(torch.autograd.Function):
    """A linear layer whose sums stay in fp32. Widening the operands would miss the tensor cores."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        if x.device.type == "cpu" or x.dtype == torch.float32:
            return x.float() @ weight.float().T
        return torch.mm(x, weight.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        upstream = upstream.to(x.dtype)
        return upstream @ weight, upstream.T @ x if ctx.needs_input_grad[1] else None


class _WithLoss(torch.autograd.Function):
    """Passes `x` on, and takes `weight * loss` along in its backward, on whichever pipeline stage that is."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor, weight: float) -> Tensor:
        ctx.weight = weight
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, grad.new_full((), ctx.weight, dtype=torch.float32), None
