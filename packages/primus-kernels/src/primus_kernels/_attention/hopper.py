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
    (64, 64): {"KEYS": 128, "CONSUMERS": 3, "STAGES": 4, "Q_REGISTERS": 0},
    (128, 128): {"KEYS": 128, "CONSUMERS": 2, "STAGES": 2, "Q_REGISTERS": 1},
    (192, 128): {"KEYS": 128, "CONSUMERS": 2, "STAGES": 2, "Q_REGISTERS": 0},
    (256, 256): {"KEYS": 64, "CONSUMERS": 2, "STAGES": 2, "Q_REGISTERS": 0},
}
_WIDE_STAGES = {192: 4, 256: 2}
_WAVES = 4
_CACHED_BYTES = 16 << 20


def has_kernel(chip: Chip, dtype: torch.dtype, key_dim: int, value_dim: int) -> bool:
    fits = 32 < max(key_dim, value_dim) <= 256 and key_dim % 8 == value_dim % 8 == 0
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
        self.dim, self.value_dim = next(
            each for each in _FORWARD if key_dim <= each[0] and self.v.shape[3] <= each[1]
        )
        self.group, self.streams = self.heads // key_heads, self.batch * key_heads
        self.sequences = count_sequences(cu_seqlens, self.batch)
        self.processors = chip_of(self.q).processors

    def forward(self, sinks: Tensor | None, out: Tensor, lse: Tensor) -> None:
        settings = _FORWARD[self.dim, self.value_dim]
        consumers, units = (
            settings["CONSUMERS"],
            count_slots(self.cu_seqlens, 1, self.length, 64) * self.group,
        )
        slots = cdiv(units, consumers) if self.cu_seqlens is None else units // consumers + self.sequences
        together = self._cached_streams(1)
        tickets = lse.new_zeros(1, dtype=torch.int32)
        sinks = None if sinks is None else sinks.float().contiguous()
        arguments = (
            self._maps((self.q, 64), (self.k, settings["KEYS"]), (self.v, settings["KEYS"]), (out, 16))
            + self._schedule(tickets, slots, together, together)
            + struct.pack("2Pf", nvrtc.address(sinks), lse.data_ptr(), self.scale * LOG2_E.value)
        )
        self._launch("forward", consumers, settings, slots, arguments)

    def backward(
        self, out: Tensor, dout: Tensor, lse: Tensor, dq: Tensor, dk: Tensor, dv: Tensor, statistics: Tensor
    ) -> None:
        if (copies := self._key_copies()) > 1:
            k, v = (x.repeat_interleave(copies, 2) for x in (self.k, self.v))
            parts = k.new_empty(k.shape), v.new_empty(v.shape)
            call = Call((self.q, k, v), self.cu_seqlens, self.scale, self.window)
            call.backward(out, dout, lse, dq, *parts, statistics)
            for part, whole in zip(parts, (dk, dv), strict=True):
                torch.sum(torch.unflatten(part, 2, (-1, copies)), 3, out=whole)
            return
        dout, tokens = _addressable(dout), max(8192 // self.dim, 64)
        tiles = count_slots(self.cu_seqlens, self.batch, self.length, tokens) * self.heads
        by_tile = lse.new_empty(tiles, 2, tokens)
        kernel.attention_statistics[(tiles,)](
            out, dout, lse, statistics, by_tile, self.cu_seqlens, self.sequences, self.length,
            *(stride // 8 for x in (out, dout) for stride in x.stride()[:3]),
            self.heads, out.shape[3], self.value_dim, tokens, num_warps=4,
        )  # fmt: skip
        if self.dim > 128:
            self._wide_backward((self.k, self.v, self.q, dout), (dv, dk), by_tile, queries=False)
            self._wide_backward((self.q, dout, self.k, self.v), (dq, dq), by_tile, queries=True)
            return
        slots, sums = (
            count_slots(self.cu_seqlens, 1, self.keys, _KEYS),
            lse.new_empty(tiles, tokens, self.dim),
        )
        counters = lse.new_zeros(1 + 2 * self.streams * slots, dtype=torch.int32)
        # A block waits for the one before it in its stream, so few of a stream should run at once. With many more
        # streams in a group, the sums would leave the L2 cache. Packed sequences may be short.
        longest = cdiv(self.keys, _KEYS) if self.cu_seqlens is None else 1
        together = cdiv(_WAVES * self.processors, longest)
        pointers = by_tile.data_ptr(), sums.data_ptr(), counters.data_ptr() + 4
        arguments = (
            self._maps((self.q, tokens), (self.k, _KEYS), (self.v, _KEYS), (dout, tokens))
            + self._maps((dq, 64), (dk, 64), (dv, 64))
            + self._schedule(counters, slots, together, together)
            + struct.pack("3P2f", *pointers, self.scale, self.scale * LOG2_E.value)
        )
        self._launch("backward", 2, {}, slots, arguments)

    def _key_copies(self) -> int:
        """A block of keys serves a whole group of heads. Where that leaves processors idle, the groups are split."""
        blocks = self.streams * cdiv(self.keys, _KEYS if self.dim <= 128 else 64)
        divisors = (each for each in range(1, self.group) if self.group % each == 0)
        return next((each for each in divisors if 2 * each * blocks >= 3 * self.processors), self.group)

    def _wide_backward(
        self,
        inputs: tuple[Tensor, ...],
        gradients: tuple[Tensor, Tensor],
        statistics: Tensor,
        *,
        queries: bool,
    ) -> None:
        slots = count_slots(self.cu_seqlens, 1, inputs[0].shape[1], 64) * (self.group if queries else 1)
        tickets, together = (
            statistics.new_zeros(1, dtype=torch.int32),
            self._cached_streams(1 if queries else self.group),
        )
        # The last group has enough blocks to end all processors together.
        last = max(together, cdiv(2 * self.processors, slots))
        arguments = (
            self._maps(*((x, 64) for x in inputs), *((x, 16) for x in gradients))
            + self._schedule(tickets, slots, together, last)
            + struct.pack("P2f", statistics.data_ptr(), self.scale, self.scale * LOG2_E.value)
        )
        self._launch(
            "wide_backward", 2, {"QUERIES": queries, "STAGES": _WIDE_STAGES[self.dim]}, slots, arguments
        )

    def _cached_streams(self, heads: int) -> int:
        """How many streams at a time keep what they read again, of so many heads each, in the L2 cache."""
        return max(_CACHED_BYTES // (2 * self.keys * (self.dim + self.value_dim) * heads), 1)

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
        defines = {
            "FP16": self.q.dtype == torch.float16,
            "DIM": self.dim,
            "VALUE_DIM": self.value_dim,
            "GROUP": self.group,
            **settings,
        }
        source, threads = f"_attention/hopper_{name}.cu", 128 * (consumers + 1)
        function = nvrtc.Kernel(source, f"attention_{name}_hopper", threads, tuple(defines.items()))
        function.launch(min(self.processors, self.streams * slots), arguments)
