"""Launches the recurrence's Triton kernels."""

from typing import Any

import torch
from torch import Tensor

from primus_kernels._recurrence import kernel
from primus_kernels._recurrence.tiling import chunk_size, tilings
from primus_kernels._runtime.chips import cdiv, chip_of
from primus_kernels._runtime.dispatch import warn_of_wrong_matmuls
from primus_kernels._runtime.layout import contiguous
from primus_kernels._sequences.packing import count_sequences, count_slots


class Call:
    """q, k and v are [batch, length, heads, dim] with evenly spaced tokens. `saved` is from `empty_saved`."""

    def __init__(
        self,
        qkv: tuple[Tensor, ...],
        skip: Tensor | None,
        cu_seqlens: Tensor | None,
        saved: tuple[Tensor, ...],
        scale: float,
        delta: bool,
    ) -> None:
        (self.q, self.k, self.v), self.skip, self.cu_seqlens = qkv, contiguous(skip), contiguous(cu_seqlens)
        (batch, self.length, self.heads, self.value_dim), (groups, self.key_dim) = (
            self.v.shape,
            self.k.shape[2:],
        )
        self.saved, self.scale, self.slots = saved, scale, saved[0].shape[0]
        self.sequences = count_sequences(cu_seqlens, batch)
        self.steps = [x.stride(1) for x in qkv]
        self.tilings = tilings(chip_of(self.v), self.v.dtype, self.key_dim, self.value_dim)
        self.constants = {
            "HEADS": self.heads,
            "GROUP": self.heads // groups,
            "KEY_DIM": self.key_dim,
            "DELTA": delta,
            "CHUNK": chunk_size(self.v.dtype),
        }

    @staticmethod
    def empty_saved(v: Tensor, cu_seqlens: Tensor | None, delta: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The gates, the scores and the inverses."""
        (batch, length, heads, _), chunk = v.shape, chunk_size(v.dtype)
        slots = count_slots(cu_seqlens, batch, length, chunk)
        return (
            v.new_empty(slots, heads, 2, chunk, dtype=torch.float32),
            v.new_empty(slots, heads, chunk, chunk),
            v.new_empty(slots if delta else 0, heads, chunk, chunk),
        )

    def forward(self, g: Tensor, beta: Tensor, out: Tensor) -> None:
        warn_of_wrong_matmuls(self.q)
        tiling = self.tilings.prepare
        kernel.recurrence_prepare[(self.slots * self.heads,)](
            self.q, self.k, g, beta, *self.saved, self.scale, self.cu_seqlens, self.sequences, self.length,
            *self.steps[:2], **self.constants, KEY_BLOCK=tiling.key_block,
            num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip
        self._scan(kernel.recurrence_scan, self.v, self.skip, *self.saved, out, None, V_STEP=self.steps[2])

    def backward(
        self, dout: Tensor, dv: Tensor, dg: Tensor, dbeta: Tensor, dskip: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns each head's dq and dk."""
        v, tiling = self.v, self.tilings.gradients
        u, dz = torch.empty_like(dv), torch.empty_like(dv)
        states, dstates = (
            v.new_empty(self.slots, self.heads, self.value_dim, self.key_dim) for _ in range(2)
        )
        self._scan(kernel.recurrence_scan, v, None, *self.saved, u, states, V_STEP=self.steps[2])
        self._scan(kernel.recurrence_scan_backward, dout, *self.saved, dz, dstates)
        dq, dk = (v.new_empty(*v.shape[:3], self.key_dim) for _ in range(2))
        kernel.recurrence_gradients[(self.slots * self.heads,)](
            self.q, self.k, v, self.skip, dout, self.saved[0], u, dz, states, dstates, dq, dk, dv, dg, dbeta,
            dskip, self.scale, self.cu_seqlens, self.sequences, self.length, *self.steps, **self.constants,
            VALUE_DIM=self.value_dim, KEY_BLOCK=tiling.key_block, VALUE_BLOCK=tiling.value_block,
            num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip
        return dq, dk

    def _scan(self, function: Any, *tensors: Tensor | None, **constants: int) -> None:
        tiling = self.tilings.scan
        function[(self.sequences * self.heads * cdiv(self.value_dim, tiling.value_block),)](
            self.q, self.k, *tensors, self.scale, self.cu_seqlens, self.length, *self.steps[:2],
            **self.constants, **constants, VALUE_DIM=self.value_dim, KEY_BLOCK=tiling.key_block,
            VALUE_BLOCK=tiling.value_block, STAGES=tiling.stages, num_warps=tiling.warps,
        )  # fmt: skip
