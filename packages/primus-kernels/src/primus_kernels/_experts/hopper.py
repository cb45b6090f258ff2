"""Launches Hopper's grouped GEMM. With no `offsets`, the weight is one matrix and takes all the rows."""

import struct

import torch
from torch import Tensor

from primus_kernels._runtime import nvrtc
from primus_kernels._runtime.chips import chip_of

_PLAIN, _SWIGLU, _SWIGLU_GRADIENT = range(3)


def takes(x: Tensor, weight: Tensor, offsets: Tensor | None) -> bool:
    """For x weight'. cuBLAS has smaller tiles for a plain matmul that would fill the card only a few times."""
    chip, (columns, depth) = chip_of(x), weight.shape[-2:]
    least = 1 if offsets is not None else 4 * chip.processors * 128 * 256
    return (
        nvrtc.allowed(chip)
        and x.dtype.itemsize == 2
        and columns % 8 == depth % 8 == 0
        and len(x) * columns >= least
    )


def gemm(y: Tensor, x: Tensor, weight: Tensor, offsets: Tensor | None, transpose: bool) -> None:
    """y = x weight', or x weight."""
    _launch(_PLAIN, x, _split(weight, 1), offsets, not transpose, _split(y, 1), _split(y, 1))


def gated_gemm(
    gate_up: Tensor, activation: Tensor, x: Tensor, weight: Tensor, offsets: Tensor | None
) -> None:
    """gate_up = x weight', and its SwiGLU."""
    halves = weight.view(-1, 2, weight.shape[-2] // 2, weight.shape[-1]).transpose(1, 2)
    _launch(_SWIGLU, x, halves, offsets, False, _split(gate_up, 2), _split(activation, 1))


def gated_gradient(
    dgate_up: Tensor, dy: Tensor, weight: Tensor, gate_up: Tensor, offsets: Tensor | None
) -> None:
    """The gradient of `gate_up`, where dy weight is that of its SwiGLU."""
    _launch(_SWIGLU_GRADIENT, dy, _split(weight, 1), offsets, True, _split(dgate_up, 2), _split(gate_up, 2))


def _split(x: Tensor, heads: int) -> Tensor:
    return x.view(-1, x.shape[-2], heads, x.shape[-1] // heads)


def _launch(
    epilogue: int,
    x: Tensor,
    weight: Tensor,
    offsets: Tensor | None,
    transposed: bool,
    out: Tensor,
    extra: Tensor,
) -> None:
    # A pair of blocks takes 256 rows, too many of which would lie past the end of a small expert.
    cluster = 2 if offsets is None else 1
    defines = {
        "FP16": x.dtype == torch.float16,
        "DEPTH": x.shape[1],
        "COLUMNS": out.shape[3],
        "TRANSPOSED": transposed,
        "EPILOGUE": epilogue,
        "CLUSTER": cluster,
    }
    arguments = (
        nvrtc.tensor_map(_split(x, 1), 128)
        + nvrtc.tensor_map(weight, 64 if transposed else 128)
        + b"".join(nvrtc.tensor_map(each, 16, ragged=True) for each in (out, extra))
        + struct.pack("P2i", nvrtc.address(offsets), len(weight), len(x))
    )
    kernel = nvrtc.Kernel("_experts/hopper_gemm.cu", "grouped_gemm_hopper", 384, tuple(defines.items()))
    kernel.launch(chip_of(x).processors // cluster * cluster, arguments)
