"""The output layer and the loss, with the vocabulary's padding kept out of the softmax."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torchtitan.components.loss import IGNORE_INDEX, build_cross_entropy_loss

from primus_core.backend import Experiment
from primus_kernels import linear_cross_entropy_into
from primus_titan.model.decoder import Decoder
from primus_titan.model.shards import Impl, local
from primus_titan.model.sums import Sums, expect_fp32


class Loss:
    """The sum over a micro-batch's tokens, divided by `tokens`."""

    stage: Decoder
    """The one that holds the head. FSDP leaves its weight gathered from the forward pass to the backward."""

    def __init__(self, experiment: Experiment, sums: Sums | None, job_config: Any) -> None:
        self.tokens: Tensor | float = 1.0
        self._sums = sums
        self._vocab_size, self._kernels = experiment.model.vocab_size, experiment.train.kernels
        self._titans = build_cross_entropy_loss(job_config)

    def __call__(self, hidden: Tensor, labels: Tensor) -> Tensor:
        head = self.stage.head
        if isinstance(head, DTensor):
            hidden = DTensor.from_local(hidden, head.device_mesh, [Shard(1)])
            hidden = hidden.redistribute(placements=[Replicate()])
        if self._kernels == "stock":
            return self._stock(hidden, head, labels) / self.tokens
        return self._fused(hidden, head, labels, self._kernels) / self.tokens

    def _stock(self, hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
        padding = None
        if len(head) > self._vocab_size:
            padding = torch.zeros(len(head), dtype=head.dtype, device=head.device)
            padding[self._vocab_size :] = torch.finfo(head.dtype).min
            if isinstance(head, DTensor):
                padding = distribute_tensor(padding, head.device_mesh, [Shard(0)], src_data_rank=None)
        total: Tensor = self._titans(torch.nn.functional.linear(hidden, head, padding), labels)
        return total.full_tensor() if isinstance(total, DTensor) else total

    def _fused(self, hidden: Tensor, head: Tensor, labels: Tensor, impl: Impl) -> Tensor:
        """Finds both gradients along with the loss, so that no more than a chunk of the logits is held."""
        group = head.device_mesh.get_group() if isinstance(head, DTensor) else None
        hidden, head = local(hidden), local(head)
        sums, for_head = self._sums, None
        if torch.is_grad_enabled():
            for_head = sums.total("head", head) if sums else torch.zeros_like(head, dtype=torch.float32)
        total, for_hidden = linear_cross_entropy_into(
            hidden,
            head,
            labels,
            for_head,
            ignore_index=IGNORE_INDEX,
            vocab_size=self._vocab_size,
            group=group,
            impl=impl,
        )
        if for_head is None:
            return total
        # Two terms, because a zero-bubble schedule goes back to the hidden states first and the head later.
        total = total + _known(hidden, for_hidden, hidden.dtype)
        if not sums:
            return total + _known(head, for_head, head.dtype)
        expect_fp32(head)
        # All of a step's micro-batches are divided by the same count, so the sum can be scaled once.
        return total + _known(head, for_head, torch.float32) if sums.last else total


class _KnownGradient(torch.autograd.Function):
    """Zero, with the given gradient for `tensor`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, gradient: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(gradient)
        ctx.dtype = dtype
        return gradient.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None, None]:
        (gradient,) = ctx.saved_tensors
        # A scale with no dimensions would be rounded to bf16 before it multiplies.
        return torch.mul(gradient, scale.view(1), out=torch.empty_like(gradient, dtype=ctx.dtype)), None, None


_known: Callable[..., Tensor] = _KnownGradient.apply
