from typing import Any, Literal

import torch
from torch import Tensor

from primus_kernels._router import kernel, reference
from primus_kernels._runtime.checks import (
    check_dtype,
    check_rows,
    check_same_device,
    check_tensor,
)
from primus_kernels._runtime.chips import cdiv, chip_of, next_power_of_2
from primus_kernels._runtime.dispatch import Impl, use_triton
from primus_kernels._runtime.layout import as_rows, contiguous
from primus_kernels._runtime.library import define_op

# Elements in a program, and in each thread.
_SETTINGS = {"default": (1024, 8)}


def moe_route(
    logits: Tensor,
    top_k: int,
    *,
    score: Literal["softmax", "sigmoid"] = "softmax",
    normalize: bool = True,
    scale: float = 1.0,
    expert_bias: Tensor | None = None,
    num_groups: int = 1,
    top_groups: int | None = None,
    group_top_k: int = 2,
    impl: Impl = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """Choose each token's `top_k` experts from `logits` [..., experts], in fp32.

    Args:
        normalize, scale: the chosen scores are made to add up to 1, and then multiplied by `scale`.
        expert_bias: [experts], added to the scores for the choice alone. It gets no gradient.
        num_groups, top_groups, group_top_k: the experts form equal groups, and a token chooses only within
            its `top_groups` best, ranked by the sum of each group's `group_top_k` highest scores.

    Returns:
        The weights, fp32 [..., top_k]; the experts, int64 [..., top_k], best first with ties going to the
        lower number; and for a balance loss every expert's share of the scores, fp32 [..., experts].
    """
    op = "moe_route"
    check_dtype(op, "logits", logits)
    check_rows(op, "logits", logits)
    experts = logits.shape[-1]
    if score not in ("softmax", "sigmoid"):
        raise ValueError(f"{op}: score must be 'softmax' or 'sigmoid', not {score!r}")
    check_tensor(op, "expert_bias", expert_bias, [experts])
    check_same_device(op, logits=logits, expert_bias=expert_bias)
    if num_groups < 1 or experts % num_groups:
        raise ValueError(f"{op}: {experts} experts do not form {num_groups} equal groups")
    if top_groups is None and num_groups == 1:
        top_groups = 1
    if top_groups is None or not 1 <= top_groups <= num_groups:
        raise ValueError(f"{op}: top_groups must be from 1 to num_groups ({num_groups}), not {top_groups}")
    size = experts // num_groups
    if top_groups < num_groups and not 1 <= group_top_k <= size:
        raise ValueError(f"{op}: group_top_k must be from 1 to a group's {size} experts, not {group_top_k}")
    if not 1 <= top_k <= top_groups * size:
        raise ValueError(
            f"{op}: top_k must be from 1 to the {top_groups * size} eligible experts, not {top_k}"
        )
    route = _route if use_triton(op, impl, logits) else reference.route
    return route(
        logits, expert_bias, top_k, score == "sigmoid", normalize, scale, num_groups, top_groups, group_top_k
    )


def _launch(program: Any, logits: Tensor, *first: Any, top_k: int, options: tuple[bool, bool, float]) -> None:
    logits = as_rows(logits)
    num_tokens, experts = logits.shape
    chip = chip_of(logits)
    tile, per_thread = chip.select(_SETTINGS)
    block = next_power_of_2(experts)
    tokens = max(tile // max(block, 16), 1)
    sigmoid, normalize, scale = options
    program[(cdiv(num_tokens, tokens),)](
        logits, *first, logits.stride(0), num_tokens, scale, sigmoid, normalize, experts, top_k,
        tokens, block, num_warps=chip.warps(tokens * block, per_thread),
    )  # fmt: skip


def _outputs(logits: Tensor, bias: Tensor | None, top_k: int, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    shape = (*logits.shape[:-1], top_k)
    probs, scores = (logits.new_empty(size, dtype=torch.float32) for size in (shape, logits.shape))
    return probs, logits.new_empty(shape, dtype=torch.int64), scores


def _launch_forward(
    logits: Tensor,
    bias: Tensor | None,
    top_k: int,
    sigmoid: bool,
    normalize: bool,
    scale: float,
    groups: int,
    top_groups: int,
    group_top_k: int,
) -> tuple[Tensor, Tensor, Tensor]:
    outputs = _outputs(logits, bias, top_k)
    grouping = (groups, top_groups, group_top_k)
    options = (sigmoid, normalize, scale)
    _launch(kernel.route_forward, logits, contiguous(bias), *outputs, *grouping, top_k=top_k, options=options)
    return outputs


def _launch_backward(
    logits: Tensor,
    chosen: Tensor,
    dprobs: Tensor | None,
    dscores: Tensor | None,
    sigmoid: bool,
    normalize: bool,
    scale: float,
) -> Tensor:
    dlogits = logits.new_empty(logits.shape)
    tensors = [contiguous(tensor) for tensor in (chosen, dprobs, dscores, dlogits)]
    _launch(
        kernel.route_backward, logits, *tensors, top_k=chosen.shape[-1], options=(sigmoid, normalize, scale)
    )
    return dlogits


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(inputs[0], output[1])
    ctx.options = inputs[3:6]
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, dprobs: Tensor | None, _: None, dscores: Tensor | None) -> tuple[Tensor | None, ...]:
    logits, chosen = ctx.saved_tensors
    return _route_backward(logits, chosen, dprobs, dscores, *ctx.options), *[None] * 8


_route = define_op("moe_route", _launch_forward, _outputs, backward=_backward, setup_context=_save)
_route_backward = define_op("moe_route_backward", _launch_backward)
