"""Choosing each token's experts, and keeping their load even."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor

from primus_core.backend import Model
from primus_kernels import moe_route
from primus_megatron.model.kernels import kernel_impl
from primus_megatron.model.parameters import parameter
from primus_megatron.model.samples import Owners


class _Logits(torch.autograd.Function):
    """A linear layer whose sums stay in fp32. Megatron's widens the operands too, and so misses the matrix units."""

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


class Router(MegatronModule):
    expert_bias: Tensor | None

    def __init__(self, model: Model, config: TransformerConfig, pg_collection: Any) -> None:
        super().__init__(config)
        assert model.moe
        self.moe, self.tp_group, self.row_group = model.moe, pg_collection.tp, pg_collection.tp_cp
        experts, device = self.moe.experts, torch.cuda.current_device()
        self.weight = parameter(config, experts, config.hidden_size)
        self.bias = parameter(config, experts) if self.moe.linear_bias else None
        # Megatron finds these two by name, and moves the bias after each step.
        self.register_buffer(
            "expert_bias", torch.zeros(experts, device=device) if self.moe.expert_bias else None
        )
        self.local_tokens_per_expert = torch.zeros(experts, dtype=torch.int64, device=device)
        self.balance_sum = torch.zeros((), device=device)
        """This rank's part of the rows' balance losses, added up until the observer takes it."""
        self.balance_weight = 0.0
        """Likewise what that sum is over: rows, or in fine-tuning the trained tokens."""

    def forward(self, hidden_states: Tensor, owners: Owners | None) -> tuple[Tensor, Tensor]:
        """From [sequence, batch, width] to the weights and experts of each token, both [tokens, top_k]."""
        moe = self.moe
        logits = _Logits.apply(hidden_states.flatten(0, 1), self.weight).unflatten(0, hidden_states.shape[:2])
        if self.bias is not None:
            logits = logits + self.bias
        if moe.force_balance:
            logits = logits - logits.detach() + torch.randn_like(logits)
        weights, chosen, shares = moe_route(
            logits,
            moe.top_k,
            score=moe.score,
            normalize=moe.normalize,
            scale=moe.scale,
            expert_bias=self.expert_bias,
            num_groups=moe.groups,
            top_groups=moe.top_groups,
            group_top_k=min(2, moe.experts // moe.groups) if moe.expert_bias else 1,
            impl=kernel_impl(),
        )
        # Not in evaluation, nor in the first of a recomputed layer's two passes.
        if torch.is_grad_enabled():
            loss = self._balance_samples(chosen, shares, owners) if owners else self._balance(chosen, shares)
            weights = MoEAuxLossAutoScaler.apply(weights, loss)
        return weights.flatten(0, 1), chosen.flatten(0, 1)

    def _balance(self, chosen: Tensor, shares: Tensor) -> Tensor:
        """A row's loss is `experts * sum(share of its picks * its mean score)`, which is 1 for an even load."""
        moe, length = self.moe, len(chosen) * self.row_group.size()
        picks = chosen.transpose(0, 1).flatten(1)
        counts = picks.new_zeros(len(picks), moe.experts).scatter_add_(1, picks, torch.ones_like(picks))
        if moe.expert_bias:
            self.local_tokens_per_expert += counts.sum(0)
        if self.row_group.size() > 1:
            torch.distributed.all_reduce(counts, group=self.row_group)
        loss = (counts * shares.sum(0)).sum() * (moe.experts / moe.top_k / length**2)
        self.balance_sum += loss.detach()
        self.balance_weight += len(picks) / self.row_group.size()
        # Gradients are divided by the step's tokens later, so a row weighs as much as its length.
        return loss * (moe.balance_loss * length)

    def _balance_samples(self, chosen: Tensor, shares: Tensor, owners: Owners) -> Tensor:
        """The same for each sample, which weighs as much as its trained tokens. Padding counts for nothing."""
        moe, picks = self.moe, (owners.of_token[..., None] * self.moe.experts + chosen).flatten()
        counts = picks.new_zeros(len(owners.weights) * moe.experts).scatter_add_(
            0, picks, torch.ones_like(picks)
        )
        counts, weights = counts.view(-1, moe.experts), owners.weights[:, None]
        if moe.expert_bias:
            self.local_tokens_per_expert += (counts * (weights > 0)).sum(0)
        if self.row_group.size() > 1:
            torch.distributed.all_reduce(counts, group=self.row_group)
        loss = ((counts * weights)[owners.of_token] * shares).sum() * (moe.experts / moe.top_k)
        self.balance_sum += loss.detach()
        self.balance_weight += owners.trained / self.row_group.size()
        return loss * moe.balance_loss

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # The bias moves in steps that bf16 would round away, so it is left out of the model's cast.
        bias, self.expert_bias = self.expert_bias, None
        super()._apply(fn, recurse)
        self.expert_bias = bias
        return self
