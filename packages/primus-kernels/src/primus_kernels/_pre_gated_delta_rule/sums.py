"""The gradients of a filter, its bias, A_log and dt_bias, which a backward kernel leaves in one fp32 row."""

from torch import Tensor


def count_sums(weight: Tensor, A_log: Tensor) -> int:
    return (weight.shape[1] + 1) * weight.shape[0] + 2 * A_log.shape[0]


def split_sums(
    sums: Tensor, weight: Tensor, bias: Tensor | None, A_log: Tensor, dt_bias: Tensor
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    (channels, width), heads, dtype = weight.shape, A_log.shape[0], weight.dtype
    if A_log.dtype == dtype and dt_bias.dtype == dtype and (bias is None or bias.dtype == dtype):
        sums = sums.to(dtype)  # autograd would launch a cast for each
    dweight, dbias, dA_log, ddt_bias = sums.split_with_sizes([width * channels, channels, heads, heads])
    return dweight.view(width, channels).t(), None if bias is None else dbias, dA_log, ddt_bias
