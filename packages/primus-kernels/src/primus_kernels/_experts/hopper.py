"""Launches Hopper's grouped GEMMs. With no `offsets`, the weight is one matrix and takes all the rows.

With `tokens`, an operand is a matrix of tokens, and its rows are gathered from there as they are loaded.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from primus_kernels._experts import kernel
from primus_kernels._runtime import nvrtc
from primus_kernels._runtime.chips import Chip, cdiv, chip_of, next_power_of_2

_PLAIN, _SWIGLU, _SWIGLU_GRADIENT, _SCALED = range(4)
MICRO_BATCHES = 8
"""The most that one weight gradient sums."""
_TRANSPOSED_COLUMNS, _TRANSPOSED_BLOCK = 1024, 128  # for a program, and at a time


class Rows(NamedTuple):
    """An operand: `values`, or their rows `tokens`. `factors` are a router's weights, or FP8 scales."""

    values: Tensor
    tokens: Tensor | None = None
    factors: Tensor | None = None

    @property
    def total(self) -> int:
        return len(self.values if self.tokens is None else self.tokens)


class Term(NamedTuple):
    """One micro-batch's share of the experts' weight gradients: dy' x over each expert's rows."""

    dy: Rows
    x: Rows
    offsets: Tensor


def has_kernel(chip: Chip, dtype: torch.dtype, *sizes: int) -> bool:
    return nvrtc.allowed(chip) and dtype.itemsize == 2 and not any(size % 8 for size in sizes)


def takes(x: Tensor, weight: Tensor, offsets: Tensor | None) -> bool:
    """For x weight'. cuBLAS has smaller tiles for a plain matmul that would fill the card only a few times."""
    chip, (columns, depth) = chip_of(x), weight.shape[-2:]
    least = 1 if offsets is not None else 4 * chip.processors * 128 * 256
    return has_kernel(chip, x.dtype, columns, depth) and len(x) * columns >= least


def gemm(y: Tensor, x: Tensor, weight: Tensor, offsets: Tensor | None, transpose: bool) -> None:
    """y = x weight', or x weight."""
    _multiply(_PLAIN, Rows(x), _split(weight, 1), offsets, not transpose, _split(y, 1))


def scaled_gemm(y: Tensor, x: Rows, weight: Tensor, weight_scale: Tensor, offsets: Tensor) -> None:
    """y = x weight' from E4M3, which the loads take for half as many 16-bit values."""
    x, weight = x._replace(values=x.values.view(torch.int16)), weight.view(torch.int16)[:, :, None]
    _multiply(_SCALED, x, weight, offsets, False, _split(y, 1), weight_scale=weight_scale)


def gated_gemm(
    gate_up: Tensor, activation: Tensor, x: Rows, weight: Tensor, offsets: Tensor | None, gelu: bool = False
) -> None:
    """gate_up = x weight', unless it has no rows, and its SwiGLU times the factors."""
    halves = weight.view(-1, 2, weight.shape[-2] // 2, weight.shape[-1]).transpose(1, 2)
    extra = _split(activation, 1)
    _multiply(
        _SWIGLU, x, halves, offsets, False, _split(gate_up, 2) if len(gate_up) else extra, extra, gelu=gelu
    )


def gated_gradient(
    dgate_up: Tensor,
    dfactors: Tensor | None,
    dy: Rows,
    weight: Tensor,
    gate_up: Tensor,
    offsets: Tensor | None,
    gelu: bool = False,
) -> None:
    """The gradients of `gate_up` and of the factors, where dy weight is that of `gated_gemm`'s activation."""
    out, extra = _split(dgate_up, 2), _split(gate_up, 2)
    _multiply(
        _SWIGLU_GRADIENT, dy, _split(weight, 1), offsets, True, out, extra, dfactors=dfactors, gelu=gelu
    )


def dfactor_columns(ffn: int) -> int:
    """`gated_gradient` leaves a factor's gradient as the sum of this many terms."""
    return cdiv(ffn, 256)


def weight_grad(out: Tensor, terms: Sequence[Term]) -> None:
    """out = the sum of the terms, which all gather the same operand. An fp32 `out` is added to."""
    dy, x, _ = terms[0]
    gather = 1 if dy.tokens is not None else 2 if x.tokens is not None else 0
    batches = [
        b"".join(nvrtc.tensor_map(_split(each.values, 1), 64, ragged=True) for each in (dy, x))
        + _routing(x if gather == 2 else dy, offsets).ljust(64, b"\0")
        for dy, x, offsets in terms
    ]
    arguments = b"".join(batches).ljust(MICRO_BATCHES * len(batches[0]), b"\0") + struct.pack("i", len(terms))
    _launch_weight_grad("weight_grad", out, x.values, gather, arguments)


def fp8_weight_grad(out: Tensor, terms: Sequence[Term]) -> None:
    """The same from rows of E4M3, whose factors are their scales."""
    (experts, _, inputs), (dys, xs, offsets) = out.shape, zip(*terms, strict=True)
    blocks = sum(each.total for each in xs) // 128 + experts
    transposed = out.new_empty(blocks, inputs, 1, 128, dtype=torch.float8_e4m3fn)
    rows, starts = (out.new_empty(size, dtype=torch.int32) for size in (128 * blocks, experts + 1))
    scales = out.new_empty(blocks, dtype=torch.float32)
    dy_tokens, x_tokens = (
        None if each[0].tokens is None else tuple(x.tokens for x in each) for each in (dys, xs)
    )
    kernel.transpose_rows[(blocks, cdiv(inputs, _TRANSPOSED_COLUMNS))](
        transposed, rows, scales, starts, offsets, tuple(x.values.view(transposed.dtype) for x in xs),
        x_tokens, tuple(x.factors for x in xs), dy_tokens, tuple(dy.factors for dy in dys),
        MICRO_BATCHES, experts, next_power_of_2(experts), inputs, _TRANSPOSED_COLUMNS, _TRANSPOSED_BLOCK,
        out.dtype == torch.float32,
    )  # fmt: skip
    sources = [dy.values.data_ptr() for dy in dys] + [0] * (MICRO_BATCHES - len(terms))
    arguments = nvrtc.tensor_map(transposed.view(torch.int16), 128) + struct.pack(
        f"{MICRO_BATCHES + 3}P", *sources, *map(nvrtc.address, (rows, scales, starts))
    )
    _launch_weight_grad("fp8_weight_grad", out, out, 1, arguments)


def _launch_weight_grad(name: str, out: Tensor, like: Tensor, gather: int, arguments: bytes) -> None:
    experts, outputs, inputs = out.shape
    claimed = out.new_zeros(1, dtype=torch.int32)
    gradient = nvrtc.tensor_map(_split(out, 1), 16) + struct.pack("Pi52x", claimed.data_ptr(), experts)
    defines = {
        "OUTPUTS": outputs,
        "INPUTS": inputs,
        "ACCUMULATE": out.dtype == torch.float32,
        "GATHER": gather,
        "MICRO_BATCHES": MICRO_BATCHES,
    }
    tiles = cdiv(inputs, 256) if gather == 2 else cdiv(outputs, 128)
    paired = tiles % 2 == 0 or tiles > 16
    _launch(f"hopper_{name}.cu", f"{name}_hopper", like, defines, paired, gradient + arguments)


def _split(x: Tensor, heads: int) -> Tensor:
    return x.view(-1, x.shape[-2], heads, x.shape[-1] // heads)


def _routing(x: Rows, offsets: Tensor | None) -> bytes:
    pointers = map(nvrtc.address, (offsets, x.tokens, x.values))
    return struct.pack("3P2i", *pointers, 1 if offsets is None else len(offsets), x.total)


def _multiply(
    epilogue: int, x: Rows, weight: Tensor, offsets: Tensor | None, transposed: bool, out: Tensor,
    extra: Tensor | None = None, *, dfactors: Tensor | None = None, weight_scale: Tensor | None = None,
    gelu: bool = False,
) -> None:  # fmt: skip
    defines = {
        "DEPTH": x.values.shape[1],
        "COLUMNS": out.shape[3],
        "TRANSPOSED": transposed,
        "EPILOGUE": epilogue,
        "GELU": gelu,
        "GATHER": x.tokens is not None,
    }
    arguments = (
        nvrtc.tensor_map(_split(x.values, 1), 128)
        + nvrtc.tensor_map(weight, 64 if transposed else 128)
        + b"".join(nvrtc.tensor_map(each, 16, ragged=True) for each in (out, out if extra is None else extra))
        + _routing(x, offsets)
        + struct.pack("3Pi", *map(nvrtc.address, (x.factors, dfactors, weight_scale)), out is not extra)
    )
    _launch("hopper_gemm.cu", "grouped_gemm_hopper", out, defines, True, arguments)


def _launch(
    source: str, name: str, like: Tensor, defines: dict[str, int], paired: bool, arguments: bytes
) -> None:
    cluster = 1 + paired
    defines = defines | {"FP16": like.dtype != torch.bfloat16, "CLUSTER": cluster}
    compiled = nvrtc.Kernel(f"_experts/{source}", name, 384, tuple(defines.items()))
    compiled.launch(chip_of(like).processors // cluster * cluster, arguments)
