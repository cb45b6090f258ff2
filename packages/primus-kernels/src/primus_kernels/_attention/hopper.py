"""Launches the CUDA kernels for Hopper, whose files say how they work."""

import struct

import torch
from torch import Tensor

from primus_kernels._attention import kernel
from primus_kernels._runtime import nvrtc
from primus_kernels._runtime.chips import Chip, cdiv, chip_of
from primus_kernels._sequences.kernel import LOG2_E
from primus_kernels._sequences.packing import count_sequences, count_slots

_KEYS = 128
# Narrow heads spend as long on exponentials as on matmuls, which a third warpgroup helps to overlap.
_FORWARD = {
    64: {"CONSUMERS": 3, "STAGES": 4, "Q_REGISTERS": 0},
    128: {"CONSUMERS": 2, "STAGES": 2, "Q_REGISTERS": 1},
}
_CACHED_BYTES = 16 << 20


def has_kernel(chip: Chip, dtype: torch.dtype, key_dim: int, value_dim: int) -> bool:
    fits = 32 < max(key_dim, value_dim) <= 128 and key_dim % 8 == value_dim % 8 == 0
    return nvrtc.allowed(chip) and dtype.itemsize == 2 and fits


def takes(q: Tensor, v: Tensor, window: int | None, softcap: float | None) -> bool:
    return has_kernel(chip_of(q), q.dtype, q.shape[3], v.shape[3]) and softcap is None and q.numel() > 0


def _addressable(x: Tensor) -> Tensor:
    """TMA needs dense heads that start on multiples of 16 bytes."""
    steps = [step for step, size in zip(x.stride()[:3], x.shape, strict=False) if size > 1]
    if x.stride(3) == 1 and x.data_ptr() % 16 == 0 and all(step and step % 8 == 0 for step in steps):
        return x
    return x.clone(memory_format=torch.contiguous_format)


class Call:
    """Tensors are [batch, tokens, heads, dim], with any strides."""

    def __init__(
        self, qkv: tuple[Tensor, Tensor, Tensor], cu_seqlens: Tensor | None, scale: float, window: int | None
    ) -> None:
        self.q, self.k, self.v = map(_addressable, qkv)
        self.cu_seqlens = None if cu_seqlens is None else cu_seqlens.int().contiguous()
        (self.batch, self.length, self.heads, key_dim), (self.keys, key_heads) = (
            self.q.shape,
            self.k.shape[1:3],
        )
        self.scale, self.window = scale, min(window or self.keys, self.keys)
        self.dim = 64 if max(key_dim, self.v.shape[3]) <= 64 else 128
        self.group, self.streams = self.heads // key_heads, self.batch * key_heads
        self.sequences = count_sequences(cu_seqlens, self.batch)
        self.processors = chip_of(self.q).processors

    def forward(self, sinks: Tensor | None, out: Tensor, lse: Tensor) -> None:
        settings = _FORWARD[self.dim]
        consumers, units = (
            settings["CONSUMERS"],
            count_slots(self.cu_seqlens, 1, self.length, 64) * self.group,
        )
        slots = cdiv(units, consumers) if self.cu_seqlens is None else units // consumers + self.sequences
        # As many streams at a time as keep their keys and values in the L2 cache.
        together = max(_CACHED_BYTES // (4 * self.keys * self.dim), 1)
        tickets = lse.new_zeros(1, dtype=torch.int32)
        sinks = None if sinks is None else sinks.float().contiguous()
        arguments = (
            self._maps((self.q, 64), (self.k, _KEYS), (self.v, _KEYS), (out, 16))
            + self._schedule(tickets, slots, together, together)
            + struct.pack("2Pf", nvrtc.address(sinks), lse.data_ptr(), self.scale * LOG2_E.value)
        )
        self._launch("forward", consumers, settings, slots, arguments)

    def backward(
        self, out: Tensor, dout: Tensor, lse: Tensor, dq: Tensor, dk: Tensor, dv: Tensor, statistics: Tensor
    ) -> None:
        dout, tokens = _addressable(dout), 8192 // self.dim
        tiles = count_slots(self.cu_seqlens, self.batch, self.length, tokens) * self.heads
        by_tile, sums = lse.new_empty(tiles, 2, tokens), lse.new_empty(tiles, tokens, self.dim)
        kernel.attention_statistics[(tiles,)](
            out, dout, lse, statistics, by_tile, self.cu_seqlens, self.sequences, self.length,
            *(stride // 8 for x in (out, dout) for stride in x.stride()[:3]),
            self.heads, out.shape[3], self.dim, tokens, num_warps=4,
        )  # fmt: skip
        slots = count_slots(self.cu_seqlens, 1, self.keys, _KEYS)
        counters = lse.new_zeros(1 + 2 * self.streams * slots, dtype=torch.int32)
        # A group of streams has a block for each processor, and the last two. Packed sequences may be short.
        longest = cdiv(self.keys, _KEYS) if self.cu_seqlens is None else 1
        together = cdiv(self.processors, longest), cdiv(2 * self.processors, longest)
        pointers = by_tile.data_ptr(), sums.data_ptr(), counters.data_ptr() + 4
        arguments = (
            self._maps((self.q, tokens), (self.k, _KEYS), (self.v, _KEYS), (dout, tokens))
            + self._maps((dq, 64), (dk, 64), (dv, 64))
            + self._schedule(counters, slots, *together)
            + struct.pack("3P2f", *pointers, self.scale, self.scale * LOG2_E.value)
        )
        self._launch("backward", 2, {}, slots, arguments)

    def _maps(self, *boxes: tuple[Tensor, int]) -> bytes:
        return b"".join(nvrtc.tensor_map(x, rows, ragged=self.cu_seqlens is not None) for x, rows in boxes)

    def _schedule(self, tickets: Tensor, slots: int, group: int, last_group: int) -> bytes:
        return struct.pack(
            "2P9i0P", nvrtc.address(self.cu_seqlens), tickets.data_ptr(), self.sequences, self.length,
            self.keys - self.length, self.window, self.k.shape[2], self.streams, slots,
            min(group, self.streams), min(last_group, self.streams),
        )  # fmt: skip

    def _launch(
        self, name: str, consumers: int, settings: dict[str, int], slots: int, arguments: bytes
    ) -> None:
        defines = {"FP16": self.q.dtype == torch.float16, "DIM": self.dim, "GROUP": self.group, **settings}
        source, threads = f"_attention/hopper_{name}.cu", 128 * (consumers + 1)
        function = nvrtc.Kernel(source, f"attention_{name}_hopper", threads, tuple(defines.items()))
        function.launch(min(self.processors, self.streams * slots), arguments)
