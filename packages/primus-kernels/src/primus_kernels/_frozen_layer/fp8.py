"""Linear layers that only run forward, on a weight that is held in FP8.

The weight has one scale, and each token's input its own, so no token affects another. Scales are powers of two, so a
value rounds the same way on any rank, unless it is some 2^14 times smaller than the largest one.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from primus_kernels._experts import routed
from primus_kernels._fp8.formats import formats
from primus_kernels._runtime.chips import chip_at
from primus_kernels._runtime.dispatch import Impl, use_triton

E4M3 = torch.float8_e4m3fn
ALIGNMENT = 16


def has_e4m3(device: torch.device) -> bool:
    try:
        return formats(chip_at(device))["weight"].dtype == E4M3
    except RuntimeError:  # it has no FP8 at all
        return False


def round_rows(x: Tensor, triton: bool) -> tuple[Tensor, Tensor]:
    """A matrix in FP8, and the fp32 scale of each row."""
    if triton:
        rounded, scales, _ = routed._round(x, None, None)
        return rounded.view(E4M3), scales
    scales = _scales(x.abs().amax(1))
    return (x / scales[:, None]).to(E4M3), scales


def _scales(peaks: Tensor) -> Tensor:
    """The least powers of two that bring them below 256."""
    exponents = peaks.float().view(torch.int32) >> 23
    return torch.where(peaks.isfinite(), ((exponents - 7).clamp(min=1) << 23).view(torch.float32), torch.nan)


class Fp8Weight(NamedTuple):
    values: Tensor
    """With zeros up to multiples of 16."""
    scale: float
    outputs: int

    @classmethod
    def of(cls, weight: Tensor) -> "Fp8Weight":
        scale = _scales(torch.linalg.vector_norm(weight, torch.inf)).item()
        outputs, inputs = weight.shape
        padded = pad(weight, (0, -inputs % ALIGNMENT, 0, -outputs % ALIGNMENT))
        return cls(padded.div_(scale).to(E4M3), scale, outputs)


def frozen_fp8_linear(x: Tensor, weight: Fp8Weight, impl: Impl) -> Tensor:
    triton, rows, values = use_triton("frozen_fp8_linear", impl, x), x.flatten(0, -2), weight.values
    if spare := values.shape[1] - rows.shape[1]:
        rows = pad(rows, (0, spare))
    rounded, scales = round_rows(rows, triton)
    # PyTorch's matmul with a scale for each row has no fp32 result.
    if triton and x.is_cuda and x.dtype == torch.bfloat16:
        by_column = scales.new_full((1, len(values)), weight.scale)
        y = torch._scaled_mm(rounded, values.T, scales[:, None], by_column, out_dtype=x.dtype)
    else:
        y = (rounded.float() @ values.float().T * (scales[:, None] * weight.scale)).to(x.dtype)
    return y[:, : weight.outputs].contiguous().view(*x.shape[:-1], weight.outputs)
