"""The filter, its bias, A_log and dt_bias, which the gated delta net and Mamba2 both have."""

from typing import Any

import torch
from torch import Tensor

from primus_kernels._runtime.checks import check_tensor
from primus_kernels._sequences.layout import empty_gradient


def count_heads(op: str, A_log: Tensor, dt_bias: Tensor) -> int:
    """Raises unless each has one value for every head."""
    check_tensor(op, "A_log", A_log, ("heads",))
    check_tensor(op, "dt_bias", dt_bias, A_log.shape)
    return A_log.shape[0]


def count_sums(weight: Tensor, A_log: Tensor) -> int:
    """A backward kernel leaves their gradients in one fp32 row of this length."""
    return (weight.shape[1] + 1) * weight.shape[0] + 2 * A_log.shape[0]


def fake_backward(
    x: Tensor, weight: Tensor, bias: Tensor | None, A_log: Tensor, *_: Any
) -> tuple[Tensor, Tensor]:
    return empty_gradient(x), x.new_empty(count_sums(weight, A_log), dtype=torch.float32)


def split_sums(
    sums: Tensor, weight: Tensor, bias: Tensor | None, A_log: Tensor, dt_bias: Tensor
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    (channels, width), heads, dtype = weight.shape, A_log.shape[0], weight.dtype
    if A_log.dtype == dtype and dt_bias.dtype == dtype and (bias is None or bias.dtype == dtype):
        sums = sums.to(dtype)  # autograd would launch a cast for each
    dweight, dbias, dA_log, ddt_bias = sums.split_with_sizes([width * channels, channels, heads, heads])
    return dweight.view(width, channels).t(), None if bias is None else dbias, dA_log, ddt_bias
