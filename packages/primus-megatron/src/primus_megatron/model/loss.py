"""The summed loss of a micro-batch, as `GPTModel`'s output processor."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.utils import ensure_params_ready
from torch import Tensor

from primus_kernels import linear_cross_entropy_into
from primus_kernels.layers.micro_batch import pick

_IGNORED = -100


def stock_loss(
    *, hidden_states: Tensor, output_layer: Any, output_weight: Tensor | None, labels: Tensor, loss_mask: Tensor,
    context: int, compute_language_model_loss: Any, **unused: Any,
) -> Tensor:  # fmt: skip
    """Megatron's own, except that the vocabulary's padding is kept out of the softmax.

    `context` is the true size of the vocabulary.
    """
    rows = vars(output_layer).get("token_rows")
    logits, _ = output_layer(hidden_states, weight=rows.frozen() if rows else output_weight)
    if rows:
        logits = rows.in_logits(logits, _whole_sequence(hidden_states, output_layer))
    real = context - output_layer.tp_group.rank() * logits.size(-1)
    if real < logits.size(-1):
        padding = torch.arange(logits.size(-1), device=logits.device) >= real
        logits = logits.masked_fill(padding, torch.finfo(logits.dtype).min)
    total: Tensor = (compute_language_model_loss(labels, logits) * loss_mask).sum()
    return total


def fused_loss(
    *, hidden_states: Tensor, output_layer: Any, output_weight: Tensor | None, labels: Tensor, loss_mask: Tensor,
    context: int, trained: Tensor | None, impl: Any, **unused: Any,
) -> Tensor:  # fmt: skip
    """Never holds more than a chunk of the logits. Given the `trained` places, it makes none for the others."""
    weight = output_layer.weight if output_weight is None else output_weight
    ensure_params_ready([weight])
    group = output_layer.tp_group
    hidden_states = _whole_sequence(hidden_states, output_layer)
    hidden, targets = hidden_states.flatten(0, 1), labels.masked_fill(~loss_mask, _IGNORED).T.flatten()
    if trained is not None:
        targets = targets.index_select(0, trained)
        if len(hidden) != len(trained):  # the last layer may have picked them already
            hidden = pick(hidden, trained)
    if rows := vars(output_layer).get("token_rows"):
        hidden, weight = rows.widened(hidden)
    options: dict[str, Any] = {
        "vocab_size": context,
        "group": group if group.size() > 1 else None,
        "impl": impl,
    }
    if not torch.is_grad_enabled():
        return linear_cross_entropy_into(hidden, weight, targets, None, **options)[0]
    total: Tensor
    if weight.requires_grad and not hasattr(weight, "main_grad"):
        total = _LossWithGrad.apply(hidden, weight, targets, options)
    else:
        total = _LossIntoMainGrad.apply(hidden, weight, targets, output_layer.weight is None, options)
    return total


def _whole_sequence(hidden_states: Tensor, output_layer: Any) -> Any:
    """Either way, the backward sums the ranks' partial gradients."""
    if output_layer.sequence_parallel:
        return tensor_parallel.gather_from_sequence_parallel_region(
            hidden_states, group=output_layer.tp_group
        )
    return tensor_parallel.copy_to_tensor_model_parallel_region(hidden_states, group=output_layer.tp_group)


class _LossWithGrad(torch.autograd.Function):
    """For a sharded weight, which has no buffer. As below, the sum is the unscaled root of the backward pass."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, options: dict[str, Any]) -> Tensor:
        into = torch.zeros_like(weight, dtype=torch.float32)
        total, grad = linear_cross_entropy_into(hidden, weight, targets, into, hidden_grad=True, **options)
        ctx.save_for_backward(grad, into.to(weight.dtype))
        return total

    @staticmethod
    def backward(ctx: Any, unit: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.saved_tensors, None, None


class _LossIntoMainGrad(torch.autograd.Function):
    """Adds the weight's gradient to its fp32 buffer during the forward pass.

    That is right because this sum is the root of the backward pass, unscaled: Megatron divides the
    gradients by the count of tokens once, afterwards.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Any, targets: Tensor, tied: bool, options: dict[str, Any]
    ) -> Tensor:
        into = weight.main_grad if weight.requires_grad else None
        total, grad = linear_cross_entropy_into(hidden, weight, targets, into, hidden_grad=True, **options)
        ctx.save_for_backward(grad)
        ctx.weight, ctx.tied = weight, tied
        return total

    @staticmethod
    def backward(ctx: Any, unit: Tensor) -> tuple[Tensor | None, ...]:
        # Megatron's hook must fire once the weight's gradient is whole. A tied embedding on this rank fires
        # it later; otherwise a placeholder does, which the flag tells the hook not to add.
        placeholder = None
        if ctx.weight.requires_grad and not ctx.tied:
            ctx.weight.grad_added_to_main_grad = True
            placeholder = torch.empty_like(ctx.weight)
        return ctx.saved_tensors[0], placeholder, None, None, None
