from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from primus_kernels._cross_entropy import reference
from primus_kernels._cross_entropy.chunks import Gradients, token_losses
from primus_kernels._runtime.checks import INTEGERS, check_dtype, check_rows, check_same_device, check_shape
from primus_kernels._runtime.dispatch import Impl, use_triton
from primus_kernels._runtime.library import define_op


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    impl: Impl = "auto",
) -> Tensor:
    """Return the fp32 `cross_entropy(hidden @ weight.T, target)`, holding at most 600 MiB of logits.

    `hidden` is [..., width], `weight` [vocabulary, width] and `target` [...]. With "mean" and "sum" the
    gradients are computed along with the loss; "none" computes the logits again in the backward. The mean
    over no targets is 0. A target out of range raises on a CPU; on a GPU, where checking would stall the
    host, it makes the loss NaN.
    """
    op = "linear_cross_entropy"
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{op}: reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if torch.is_autocast_enabled(hidden.device.type):
        dtype = torch.get_autocast_dtype(hidden.device.type)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
    _check(op, hidden, weight, target)
    _check_targets(op, target, ignore_index, weight.shape[0])
    rows, ids = hidden.reshape(-1, hidden.shape[-1]), target.reshape(-1)
    if not use_triton(op, impl, hidden):
        losses = reference.token_losses(rows, weight, ids, ignore_index)
    elif reduction == "none":
        losses = _losses(rows, weight, ids, ignore_index)
    else:
        wanted = [torch.is_grad_enabled() and tensor.requires_grad for tensor in (hidden, weight)]
        losses = _loss_sum(rows, weight, ids, None, ignore_index, *wanted)[0]
    if reduction == "none":
        return losses.view(target.shape)
    total = losses.sum()
    return total if reduction == "sum" else total / (ids != ignore_index).sum().clamp(min=1)


def linear_cross_entropy_into(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    weight_grad: Tensor | None,
    *,
    hidden_grad: bool = False,
    ignore_index: int = -100,
    grad_scale: float = 1.0,
    vocab_size: int | None = None,
    group: "dist.ProcessGroup | None" = None,
    impl: Impl = "auto",
) -> tuple[Tensor, Tensor | None]:
    """`linear_cross_entropy` for a trainer that keeps its own fp32 gradients. It builds no autograd graph.

    Args:
        hidden, weight, target, ignore_index: as for `linear_cross_entropy`.
        weight_grad: fp32, shaped as `weight`. The gradient of the summed loss, times `grad_scale`, is added
            to it. With None, only the loss is computed.
        hidden_grad: return the gradient for `hidden` also without `weight_grad`, as a frozen weight needs.
        vocab_size: rows of the whole vocabulary from this one on are padding, kept out of the softmax.
        group: ranks that hold equal, consecutive slices of the vocabulary as their `weight`, and the same
            `hidden` and `target`.

    Returns:
        The fp32 sum of the losses, and the gradient for `hidden` times `grad_scale` (None unless
        asked for). With `group` the loss is the same on every rank, and the caller sums the gradient for
        `hidden` over the ranks.
    """
    op = "linear_cross_entropy_into"
    _check(op, hidden, weight, target)
    if weight_grad is not None:
        check_dtype(op, "weight_grad", weight_grad, (torch.float32,))
        check_shape(op, "weight_grad", weight_grad, weight.shape)
        check_same_device(op, weight=weight, weight_grad=weight_grad)
    held = weight.shape[0] * (1 if group is None else dist.get_world_size(group))
    if vocab_size is None:
        vocab_size = held
    elif not 0 < vocab_size <= held:
        raise ValueError(f"{op}: vocab_size must be from 1 to the weight's {held} rows, not {vocab_size}")
    _check_targets(op, target, ignore_index, vocab_size)
    triton = use_triton(op, impl, hidden)
    with torch.no_grad():
        rows, ids = hidden.reshape(-1, hidden.shape[-1]), target.reshape(-1)
        for_hidden = hidden_grad or weight_grad is not None
        arguments = (rows, weight, ids, weight_grad, for_hidden, ignore_index, grad_scale, vocab_size, triton)
        loss, dhidden = _into(*arguments) if group is None else _accumulate(*arguments, group)
        return loss, dhidden.view(hidden.shape) if for_hidden else None


def _check(op: str, hidden: Tensor, weight: Tensor, target: Tensor) -> None:
    check_rows(op, "hidden", hidden)
    check_dtype(op, "hidden", hidden)
    check_dtype(op, "weight", weight, (hidden.dtype,))
    check_dtype(op, "target", target, INTEGERS)
    check_shape(op, "weight", weight, ["vocabulary", hidden.shape[-1]])
    check_shape(op, "target", target, hidden.shape[:-1])
    check_same_device(op, hidden=hidden, weight=weight, target=target)
    if weight.shape[0] == 0:
        raise ValueError(f"{op}: weight has no rows")


def _check_targets(op: str, target: Tensor, ignore_index: int, vocab_size: int) -> None:
    if target.device.type == "cpu" and not torch.compiler.is_compiling():
        wrong = target[(target != ignore_index) & ((target < 0) | (target >= vocab_size))]
        if wrong.numel():
            raise ValueError(
                f"{op}: target {int(wrong[0])} is neither in the vocabulary of {vocab_size} "
                f"nor ignore_index ({ignore_index})"
            )


def _outputs(hidden: Tensor, weight: Tensor, for_hidden: bool, for_weight: bool) -> tuple[Tensor, Tensor]:
    """An op cannot return None, so a gradient that nobody wants is an empty tensor."""
    dweight = weight.new_empty(weight.shape if for_weight else 0, dtype=torch.float32)
    return hidden.new_empty(hidden.shape if for_hidden else 0), dweight


def _launch_losses(hidden: Tensor, weight: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    nothing = Gradients(None, None)
    return token_losses(hidden, weight, target, nothing, ignore_index=ignore_index, vocab_size=len(weight))


def _launch_loss_sum(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    token_weight: Tensor | None,
    ignore_index: int,
    for_hidden: bool,
    for_weight: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    dhidden, dweight = _outputs(hidden, weight, for_hidden, for_weight)
    into = Gradients(
        dhidden if for_hidden else None, dweight if for_weight else None, token_weight=token_weight
    )
    losses = token_losses(hidden, weight, target, into, ignore_index=ignore_index, vocab_size=len(weight))
    return losses.sum(), dhidden, dweight


def _accumulate(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    weight_grad: Tensor | None,
    for_hidden: bool,
    ignore_index: int,
    grad_scale: float,
    vocab_size: int,
    triton: bool,
    group: "dist.ProcessGroup | None",
) -> tuple[Tensor, Tensor]:
    dhidden = hidden.new_empty(hidden.shape if for_hidden else 0)
    into = Gradients(dhidden if for_hidden else None, weight_grad, accumulate=True, scale=grad_scale)
    losses = token_losses(
        hidden,
        weight,
        target,
        into,
        ignore_index=ignore_index,
        vocab_size=vocab_size,
        group=group,
        triton=triton,
    )
    return losses.sum(), dhidden


def _launch_into(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    weight_grad: Tensor | None,
    for_hidden: bool,
    ignore_index: int,
    grad_scale: float,
    vocab_size: int,
    triton: bool,
) -> tuple[Tensor, Tensor]:
    return _accumulate(
        hidden, weight, target, weight_grad, for_hidden, ignore_index, grad_scale, vocab_size, triton, None
    )


def _launch_scaled(gradient: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    # One pass that multiplies in fp32 and then rounds. A scale with no dimensions would be rounded first.
    return torch.mul(gradient, scale.view(1), out=torch.empty_like(gradient, dtype=dtype))


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.ignore_index = inputs[3]


def _losses_backward(ctx: Any, dlosses: Tensor) -> tuple[Tensor | None, ...]:
    hidden, weight, target = ctx.saved_tensors
    for_hidden, for_weight = ctx.needs_input_grad[:2]
    _, dhidden, dweight = _loss_sum(hidden, weight, target, dlosses, ctx.ignore_index, for_hidden, for_weight)
    return dhidden if for_hidden else None, dweight.to(weight.dtype) if for_weight else None, None, None


def _save_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.dtype = inputs[0].dtype


def _loss_sum_backward(ctx: Any, dloss: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    saved = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
    return *[_scaled(gradient, dloss, ctx.dtype) if wanted else None for gradient, wanted in saved], *[
        None
    ] * 5


def _fake_loss(hidden: Tensor) -> Tensor:
    return hidden.new_empty((), dtype=torch.float32)


_losses = define_op(
    "linear_cross_entropy_losses",
    _launch_losses,
    lambda hidden, *_: hidden.new_empty(hidden.shape[0], dtype=torch.float32),
    backward=_losses_backward,
    setup_context=_save_inputs,
)
_loss_sum = define_op(
    "linear_cross_entropy_sum",
    _launch_loss_sum,
    lambda hidden, weight, *rest: (_fake_loss(hidden), *_outputs(hidden, weight, *rest[-2:])),
    backward=_loss_sum_backward,
    setup_context=_save_gradients,
)
_scaled = define_op("scaled_gradient", _launch_scaled, lambda x, _, dtype: torch.empty_like(x, dtype=dtype))
_into = define_op(
    "linear_cross_entropy_into",
    _launch_into,
    lambda hidden, weight, target, grad, for_hidden, *rest: (
        _fake_loss(hidden),
        hidden.new_empty(hidden.shape if for_hidden else 0),
    ),
    mutates=["weight_grad"],
)
