"""Launches hopper_epilogues.cu. Every norm's gain is already in the weight that follows it."""

import struct

import torch
from torch import Tensor

from primus_kernels._frozen_layer.fp8 import ALIGNMENT, Fp8Weight, round_rows
from primus_kernels._matmul.hopper import launch, rows_map
from primus_kernels._runtime import nvrtc
from primus_kernels._runtime.chips import cdiv, chip_at

_RESIDUAL, _SWIGLU, _ROPE = range(3)
_TILE = 256

Weight = Tensor | Fp8Weight


def has_kernel(
    device: torch.device, dtype: torch.dtype, width: int, ffn: int, head_dim: int, *, fp8: bool = False
) -> bool:
    multiple = ALIGNMENT if fp8 else 8
    fits = head_dim in (64, 128) and width % multiple == ffn % multiple == 0
    return fits and dtype.itemsize == 2 and nvrtc.allowed(chip_at(device))


def rotation_table(positions: Tensor, inv_freq: Tensor) -> Tensor:
    angles = positions[:, None] * inv_freq
    return torch.stack([angles.cos(), angles.sin()], -1)


class Residual:
    """The residual stream, [tokens, width], which is added to in place."""

    def __init__(self, values: Tensor, eps: float) -> None:
        self.values, self._eps = values, eps
        self._squares = values.new_zeros(cdiv(values.shape[1], _TILE), len(values), dtype=torch.float32)
        self._squares[0] = torch.linalg.vector_norm(values, dim=1, dtype=torch.float32).square()

    def add_linear(self, x: Tensor, weight: Weight) -> None:
        self._multiply(_RESIDUAL, self.values, x, weight)

    def normed_swiglu(self, gate_up: Weight) -> Tensor:
        out = self.values.new_empty(len(self.values), _outputs(gate_up) // 2)
        return self._multiply(_SWIGLU, out, self.values, gate_up)

    def normed_qkv(
        self, weight: Weight, rotation: Tensor, heads: int, kv_heads: int, qk_gains: Tensor | None
    ) -> tuple[Tensor, ...]:
        """`weight` has q's rows, then k's, then v's. Each result is [tokens, heads, head_dim], and a view."""
        out, head_dim = self.values.new_empty(len(self.values), _outputs(weight)), 2 * rotation.shape[1]
        self._multiply(_ROPE, out, self.values, weight, rotation, qk_gains, (heads, kv_heads, head_dim))
        return out.view(len(out), -1, head_dim).tensor_split([heads, heads + kv_heads], 1)

    def _multiply(
        self, epilogue: int, out: Tensor, x: Tensor, weight: Weight, rotation: Tensor | None = None,
        qk_gains: Tensor | None = None, shape: tuple[int, int, int] = (0, 0, 128),
    ) -> Tensor:  # fmt: skip
        (heads, kv_heads, head_dim), scales, weight_scale = shape, None, 1.0
        if isinstance(weight, Fp8Weight):
            (x, scales), (weight, weight_scale, _) = round_rows(x, triton=True), weight
        pointers = map(nvrtc.address, (self._squares, rotation, qk_gains, scales))
        columns = heads * head_dim, kv_heads * head_dim
        arguments = rows_map(out, 16) + struct.pack(
            "4P2i3f", *pointers, *columns, self.values.shape[1], self._eps, weight_scale
        )
        defines = {"EPILOGUE": epilogue, "PARTS": len(self._squares), "HEAD": head_dim}
        defines |= {"QK_NORM": qk_gains is not None, "FP16": out.dtype == torch.float16}
        source, name = "_frozen_layer/hopper_epilogues.cu", "frozen_matmul_hopper"
        launch(source, name, x, weight, defines, arguments, gated=epilogue == _SWIGLU)
        return out


def _outputs(weight: Weight) -> int:
    return weight.outputs if isinstance(weight, Fp8Weight) else len(weight)
