"""Launches the recurrence's CUDA kernels for Hopper, whose files say how they work.

Buffers by chunk are [slot, head, ...], as in kernel.py:

- `gates` [4, CHUNK] holds c in base 2, beta, exp(c) and exp(c_last - c).
- `shares` [part, 3, CHUNK] holds what each warpgroup adds to the gradients of c, of c_last and of beta.
  Without the delta rule, even parts hold the skip's gradient in the place of beta's.

The delta rule also keeps `checkpoints`, the fp32 state after every `SEGMENT` chunks of a sequence.
"""

import struct
from typing import Any

import torch
from torch import Tensor

from primus_kernels._recurrence import gates_kernel
from primus_kernels._runtime import nvrtc
from primus_kernels._runtime.chips import cdiv, chip_of
from primus_kernels._sequences.packing import count_sequences, count_slots

Partials = tuple[Tensor, Tensor]
CHUNK, SEGMENT = 64, 8
_PASSES = ("forward", "replay", "backward")
_HEADS_PER_PROGRAM = 8  # whose fp32 gates for one token fill a sector of memory
_WARPS = 8  # that invert, each with buffers of its own in shared memory


def takes(k: Tensor, v: Tensor) -> bool:
    key_dim, value_dim = k.shape[3], v.shape[3]
    fits = key_dim <= 128 and key_dim % 8 == value_dim % 8 == 0
    return nvrtc.allowed(chip_of(v)) and v.dtype.itemsize == 2 and fits and v.numel() > 0


def _addressable(x: Tensor) -> Tensor:
    """TMA needs rows that start on multiples of 16 bytes."""
    aligned = x.data_ptr() % 16 == 0 and x.stride(1) % 8 == 0 and x.stride(1) > 0
    return x if aligned else x.clone(memory_format=torch.contiguous_format)


class Call:
    """Takes what `portable.Call` takes."""

    def __init__(
        self,
        qkv: tuple[Tensor, ...],
        skip: Tensor | None,
        cu_seqlens: Tensor | None,
        saved: tuple[Tensor, ...],
        scale: float,
        delta: bool,
    ) -> None:
        self.q, self.k, self.v = map(_addressable, qkv)
        self.skip = None if skip is None else skip.float().contiguous()
        self.cu_seqlens = None if cu_seqlens is None else cu_seqlens.int().contiguous()
        (self.gates, self.checkpoints, self.inverses), self.scale, self.delta = saved, scale, delta
        (self.batch, self.length, self.heads, self.value_dim) = self.v.shape
        self.groups, self.key_dim = self.k.shape[2:]
        # The delta rule's gradients divide 128 key columns between two warpgroups, so smaller keys are padded.
        self.keys, self.slices = 128 if delta or self.key_dim > 64 else 64, cdiv(self.value_dim, 64)
        self.sequences, self.slots = count_sequences(cu_seqlens, self.batch), self.gates.shape[0]
        self.qk_maps = self._by_token(CHUNK, self.q, self.k)
        self.batch_struct = struct.pack(
            "P4i", nvrtc.address(self.cu_seqlens), self.sequences, self.length, self.heads,
            self.heads // self.groups,
        )  # fmt: skip

    @staticmethod
    def empty_saved(v: Tensor, cu_seqlens: Tensor | None, delta: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The gates, the checkpoints and the inverses."""
        batch, length, heads, value_dim = v.shape
        slots = count_slots(cu_seqlens, batch, length, CHUNK)
        checkpoints = (batch * length - 1) // (SEGMENT * CHUNK) if delta else 0
        return (
            v.new_empty(slots, heads, 4, CHUNK, dtype=torch.float32),
            v.new_empty(checkpoints, heads, cdiv(value_dim, 64), 64 * 128, dtype=torch.float32),
            v.new_empty(slots if delta else 0, heads, CHUNK, CHUNK),
        )

    def forward(self, g: Tensor, beta: Tensor, out: Tensor) -> None:
        self._by_heads(gates_kernel.recurrence_gates, g, beta, self.gates)
        if self.delta:
            places = self.slots * self.heads
            arguments = self._by_token(CHUNK, self.k) + _by_chunk(CHUNK, self.inverses) + self.batch_struct
            arguments += struct.pack("Pi", self.gates.data_ptr(), places)
            blocks = min(cdiv(places, _WARPS), chip_of(out).processors)
            self._launch("inverses", blocks, arguments, 32 * _WARPS, WARPS=_WARPS)
        self._scan("forward", self.v, out, None)

    def backward(
        self, dout: Tensor, dv: Tensor, dg: Tensor, dbeta: Tensor, dskip: Tensor | None = None
    ) -> Partials:
        """Returns dq and dk with one or more parts for each key head, which are yet to be summed."""
        dout, dstates = _addressable(dout), self._empty_states()
        differentiate = self._differentiate_delta if self.delta else self._differentiate_mamba2
        partials, shares = differentiate(dout, dstates, dv)
        self._by_heads(
            gates_kernel.recurrence_gate_gradients, shares, dg, dbeta, dskip, PARTS=shares.shape[2], DELTA=self.delta
        )  # fmt: skip
        return partials

    def _differentiate_delta(self, dout: Tensor, dstates: Tensor, dv: Tensor) -> tuple[Partials, Tensor]:
        parts, dz = cdiv(self.slices, 2), torch.empty_like(dv)
        self._scan("backward", dout, dz, dstates)
        partials = self._empty_partials(self.heads * parts)
        shares = self.gates.new_empty(self.slots, self.heads, 2 * parts, 3, CHUNK)
        arguments = (
            self.qk_maps
            + self._by_token(CHUNK, self.v, dout, dz)
            + _by_chunk(CHUNK, self.inverses)
            + _by_chunk(128, dstates)
            + self._by_token(16, *partials, dv)
            + self.batch_struct
            + struct.pack(
                "3Pfi", *map(nvrtc.address, (self.gates, self.checkpoints, shares)), self.scale, self.slices
            )
        )
        segments = count_slots(self.cu_seqlens, self.batch, self.length, SEGMENT * CHUNK)
        self._launch("delta_gradients", segments * self.heads * parts, arguments)
        return partials, shares

    def _differentiate_mamba2(self, dout: Tensor, dstates: Tensor, dv: Tensor) -> tuple[Partials, Tensor]:
        states = self._empty_states()
        self._scan("replay", self.v, None, states)
        self._scan("backward", dout, dv, dstates)
        partials = self._empty_partials(self.groups)
        shares = self.gates.new_empty(self.slots, self.heads, 2 * self.slices, 3, CHUNK)
        arguments = (
            self.qk_maps
            + self._by_token(CHUNK, self.v, dout)
            + _by_chunk(64, states)
            + _by_chunk(64, dstates)
            + self._by_token(16, *partials)
            + self.batch_struct
            + struct.pack("2Pfi", self.gates.data_ptr(), shares.data_ptr(), self.scale, self.slices)
        )
        self._launch("mamba2_gradients", self.slots * self.groups, arguments)
        return partials, shares

    def _scan(self, name: str, values: Tensor, out: Tensor | None, states: Tensor | None) -> None:
        pointers = map(nvrtc.address, (self.gates, self.skip, self.checkpoints))
        arguments = (
            self.qk_maps
            + self._by_token(CHUNK, values)
            + _by_chunk(CHUNK, self.inverses if self.delta else None)
            + self._by_token(CHUNK, out)
            + _by_chunk(64, states)
            + self.batch_struct
            + struct.pack("3Pfi", *pointers, self.scale, self.slices)
        )
        blocks = self.sequences * self.heads * self.slices
        self._launch(name, blocks, arguments, DELTA=self.delta, PASS=_PASSES.index(name))

    def _empty_states(self) -> Tensor:
        return self.v.new_empty(self.slots, self.heads, self.value_dim, self.key_dim)

    def _empty_partials(self, count: int) -> Partials:
        shape = self.batch, self.length, count, self.key_dim
        return self.k.new_empty(shape), self.k.new_empty(shape)

    def _by_token(self, rows: int, *tensors: Tensor | None) -> bytes:
        ragged = self.cu_seqlens is not None
        return b"".join(
            bytes(128) if x is None else nvrtc.tensor_map(x, rows, ragged=ragged) for x in tensors
        )

    def _by_heads(self, function: Any, *tensors: Tensor | None, **constants: int) -> None:
        function[(self.slots * cdiv(self.heads, _HEADS_PER_PROGRAM),)](
            *tensors, self.cu_seqlens, self.sequences, self.length, self.heads, _HEADS_PER_PROGRAM, CHUNK,
            **constants, num_warps=4,
        )  # fmt: skip

    def _launch(self, name: str, blocks: int, arguments: bytes, threads: int = 384, **settings: int) -> None:
        defines = {"FP16": self.v.dtype == torch.float16, "KEYS": self.keys, "SEGMENT": SEGMENT, **settings}
        source = f"_recurrence/hopper_{'scan' if name in _PASSES else name}.cu"
        function = nvrtc.Kernel(source, f"recurrence_{name}_hopper", threads, tuple(defines.items()))
        function.launch(blocks, arguments)


def _by_chunk(rows: int, x: Tensor | None) -> bytes:
    return bytes(128) if x is None else nvrtc.tensor_map(x.transpose(1, 2), rows)
