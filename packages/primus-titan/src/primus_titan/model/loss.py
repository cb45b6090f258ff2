"""The output layer and the loss."""

from typing import Any

import torch
from torch import Tensor

from primus_kernels import linear_cross_entropy_into
from primus_kernels.layers.host import Host
from primus_kernels.layers.micro_batch import MicroBatch, pick
from primus_kernels.layers.token_rows import TokenRows


def fused_loss(
    host: Host, hidden: Tensor, batch: MicroBatch, head: Tensor, rows: TokenRows | None, vocab_size: int
) -> Tensor:
    """Finds both gradients along with the loss, so that no more than a chunk of the logits is held."""
    hidden, targets = (
        host.gather(hidden).flatten(0, 1),
        batch.targets.masked_fill(~batch.loss_mask, -100).T.flatten(),
    )
    if batch.trained is not None:
        targets = targets.index_select(0, batch.trained)
        hidden = hidden if len(hidden) == len(batch.trained) else pick(hidden, batch.trained)
    weight, buffer = host.with_buffer(head)
    if rows:
        hidden, weight = rows.widened(hidden)
    options: dict[str, Any] = {"vocab_size": vocab_size, "group": host.tensor.handle, "impl": host.impl}
    if not torch.is_grad_enabled():
        return linear_cross_entropy_into(hidden, weight, targets, None, **options)[0]
    into = (
        torch.zeros_like(weight, dtype=torch.float32) if buffer is None and weight.requires_grad else buffer
    )
    total, for_hidden = linear_cross_entropy_into(hidden, weight, targets, into, hidden_grad=True, **options)
    # Two terms, because a zero-bubble schedule goes back to the hidden states first and the head later.
    for_head = into.to(weight.dtype) if buffer is None and into is not None else None
    return total + _KnownGradient.apply(hidden, for_hidden) + _KnownGradient.apply(weight, for_head)


class _KnownGradient(torch.autograd.Function):
    """Zero, with the given gradient for `tensor`. The loss is the unscaled root of the backward pass."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, gradient: Tensor | None) -> Tensor:
        ctx.save_for_backward(gradient)
        return tensor.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, unit: Tensor) -> tuple[Tensor | None, None]:
        return ctx.saved_tensors[0], None
