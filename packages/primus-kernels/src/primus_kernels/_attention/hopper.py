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
_QUERY_GRAD = {192: {"UNITS": 2, "STAGES": 3}, 256: {"UNITS": 1, "STAGES": 4}}
_TILE_BYTES = 64 * 64 * 2
_STORED_BYTES = 576 << 20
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
        self, qkv: tuple[Tensor, Tensor, Tensor], cu_seqlens: Tensor | None, scale: float, window: int | None,
        max_seqlen: int | None = None,
    ) -> None:  # fmt: skip
        self.q, self.k, self.v = map(_addressable, qkv)
        self.cu_seqlens = None if cu_seqlens is None else cu_seqlens.int().contiguous()
        (self.batch, self.length, self.heads, key_dim), (self.keys, key_heads) = (
            self.q.shape,
            self.k.shape[1:3],
        )
        self.scale, self.window = scale, min(window or self.keys, self.keys)
        self.longest = min(max_seqlen or self.length, self.length)
        self.dim, self.value_dim = next(
            each for each in _FORWARD if key_dim <= each[0] and self.v.shape[3] <= each[1]
        )
        self.group, self.streams, self.copies = self.heads // key_heads, self.batch * key_heads, 1
        self.sequences = count_sequences(cu_seqlens, self.batch)
        self.processors = chip_of(self.q).processors

    def forward(self, sinks: Tensor | None, out: Tensor, lse: Tensor) -> None:
        settings = _FORWARD[self.dim, self.value_dim]
        slots = self._unit_slots(settings["CONSUMERS"])
        together = self._cached_streams(1)
        tickets = lse.new_zeros(1, dtype=torch.int32)
        sinks = None if sinks is None else sinks.float().contiguous()
        arguments = (
            self._maps((self.q, 64), (self.k, settings["KEYS"]), (self.v, settings["KEYS"]), (out, 16))
            + self._schedule(tickets, slots, together, together)
            + struct.pack("2Pf", nvrtc.address(sinks), lse.data_ptr(), self.scale * LOG2_E.value)
        )
        self._launch("forward", settings["CONSUMERS"], settings, self.streams * slots, arguments)

    def backward(
        self, out: Tensor, dout: Tensor, lse: Tensor, dq: Tensor, dk: Tensor, dv: Tensor, statistics: Tensor
    ) -> None:
        self.copies = self._key_copies()
        if self.copies == 1:
            self._backward(out, dout, lse, dq, dk, dv, statistics)
            return
        self.group, self.streams = self.group // self.copies, self.streams * self.copies
        parts = [x.new_empty(*x.shape[:2], x.shape[2] * self.copies, x.shape[3]) for x in (dk, dv)]
        self._backward(out, dout, lse, dq, parts[0], parts[1], statistics)
        rows = dk.numel() // dk.shape[3]
        kernel.attention_sum_copies[(cdiv(rows, 16),)](
            *parts, dk, dv, rows, self.copies, dk.shape[3], dv.shape[3], 1 << (self.dim - 1).bit_length(), 16
        )

    def _backward(
        self, out: Tensor, dout: Tensor, lse: Tensor, dq: Tensor, dk: Tensor, dv: Tensor, statistics: Tensor
    ) -> None:
        dout, tokens = _addressable(dout), max(8192 // self.dim, 64)
        tiles = count_slots(self.cu_seqlens, self.batch, self.length, tokens) * self.heads
        by_tile = lse.new_empty(tiles, 2, tokens)
        kernel.attention_statistics[(tiles,)](
            out, dout, lse, statistics, by_tile, self.cu_seqlens, self.sequences, self.length,
            *(stride // 8 for x in (out, dout) for stride in x.stride()[:3]),
            self.heads, out.shape[3], self.value_dim, tokens, num_warps=4,
        )  # fmt: skip
        if self.dim > 128:
            self._wide_backward(dout, dq, dk, dv, by_tile)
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
        self._launch("backward", 2, {}, self.streams * slots, arguments)

    def _key_copies(self) -> int:
        """A block of keys serves a whole group of heads. Where that leaves processors idle, the groups are split."""
        blocks, heads = cdiv(self.keys, _KEYS if self.dim <= 128 else 64), self._heads_at_once()
        if self.cu_seqlens is not None and self.dim > 128:
            blocks //= 4  # a long block may start late, since packed sequences are not sorted
        divisors = (each for each in range(1, self.group) if self.group % each == 0)
        busy = (each for each in divisors if self._fills(heads * each // self.group * blocks))
        return next(busy, self.group)

    def _fills(self, blocks: int) -> bool:
        return 2 * blocks >= 3 * self.processors

    def _stored_scores(self) -> tuple[int, int, int, int]:
        """`lead`, `band`, `mean` and `stream_tiles` of hopper_stored_scores.cuh."""
        band = min(cdiv(self.keys, 64), (self.window + 62) // 64 + 2)
        lead = min(cdiv(self.keys - self.length, 64) + 1, band)
        rows = cdiv(self.longest, 64)
        growing = min(rows, band - lead)
        tiles = growing * lead + growing * (growing - 1) // 2 + (rows - growing) * band
        mean, slots = cdiv(tiles, rows), count_slots(self.cu_seqlens, 1, self.length, 64)
        return lead, band, mean, tiles if self.cu_seqlens is None else mean * slots

    def _stored_heads(self) -> int:
        """How many heads' dS a launch stores: none for narrow heads, or if too few fit to keep the GPU busy."""
        heads, fit = self.batch * self.heads, _STORED_BYTES // (self._stored_scores()[-1] * _TILE_BYTES)
        # Each further launch ends on idle processors, and packed sequences give it less to do.
        blocks = fit * cdiv(self.keys, 64) // (2 if self.cu_seqlens is None else 4)
        worthwhile = self.dim > 128 and (fit >= heads or self._fills(blocks))
        return min(fit, heads) if worthwhile else 0

    def _heads_at_once(self) -> int:
        return self._stored_heads() or self.batch * self.heads

    def _wide_backward(self, dout: Tensor, dq: Tensor, dk: Tensor, dv: Tensor, statistics: Tensor) -> None:
        streams, layout = range(self.streams), self._stored_scores()
        zeros = statistics.new_zeros(_TILE_BYTES // 4 + 2 * self.streams, dtype=torch.int32)
        tickets = zeros[_TILE_BYTES // 4 :]
        if not (fit := self._stored_heads() // self.group):
            self._from_scores((dv, dk), dout, statistics, streams, tickets)
            self._from_scores((dq,), dout, statistics, streams, tickets[1:])
            return
        at_once = cdiv(self.streams, cdiv(self.streams, fit))
        tiles = statistics.new_empty(at_once * self.group * layout[-1], _TILE_BYTES, dtype=torch.uint8)
        stored, settings = struct.pack("P4i", tiles.data_ptr(), *layout), _QUERY_GRAD[self.dim]
        slots = self._unit_slots(2 * settings["UNITS"])
        for first in streams[::at_once]:
            part = streams[first : first + at_once]
            self._from_scores((dv, dk), dout, statistics, part, tickets[2 * first :], stored)
            arguments = (
                self._maps((self.k, 64), (dq, 64))
                + self._wide_schedule(tickets[2 * first + 1 :], slots, 1, part)
                + stored
                + struct.pack("Pf", zeros.data_ptr(), self.scale)
            )
            self._launch("query_grad", 2, settings, len(part) * slots, arguments)

    def _from_scores(
        self,
        gradients: tuple[Tensor, ...],
        dout: Tensor,
        statistics: Tensor,
        streams: range,
        tickets: Tensor,
        stored: bytes | None = None,
    ) -> None:
        """Recomputes the scores, for dV and dK or for dQ alone."""
        queries = len(gradients) == 1
        inputs = (self.q, dout, self.k, self.v) if queries else (self.k, self.v, self.q, dout)
        slots = count_slots(self.cu_seqlens, 1, inputs[0].shape[1], 64) * (self.group if queries else 1)
        arguments = (
            self._maps(*((x, 64) for x in inputs), (gradients[0], 16), (gradients[-1], 16))
            + self._wide_schedule(tickets, slots, 1 if queries else self.group, streams)
            + (stored or bytes(struct.calcsize("P4i")))
            + struct.pack("P2f", statistics.data_ptr(), self.scale, self.scale * LOG2_E.value)
        )
        settings = {"QUERIES": queries, "STORES": stored is not None, "STAGES": _WIDE_STAGES[self.dim]}
        self._launch("wide_backward", 2, settings, len(streams) * slots, arguments)

    def _wide_schedule(self, tickets: Tensor, slots: int, heads: int, streams: range) -> bytes:
        together = self._cached_streams(heads)
        # The last group has enough blocks to end all processors together.
        return self._schedule(
            tickets, slots, together, max(together, cdiv(2 * self.processors, slots)), streams
        )

    def _unit_slots(self, count: int) -> int:
        """A stream's blocks of work, of `count` times 64 queries each."""
        units = count_slots(self.cu_seqlens, 1, self.length, 64) * self.group
        return cdiv(units, count) if self.cu_seqlens is None else units // count + self.sequences

    def _cached_streams(self, heads: int) -> int:
        """How many streams at a time keep what they read again, of so many heads each, in the L2 cache."""
        return max(_CACHED_BYTES // (2 * self.keys * (self.dim + self.value_dim) * heads), 1)

    def _maps(self, *boxes: tuple[Tensor, int]) -> bytes:
        return b"".join(nvrtc.tensor_map(x, rows, ragged=self.cu_seqlens is not None) for x, rows in boxes)

    def _schedule(
        self, tickets: Tensor, slots: int, group: int, last_group: int, streams: range | None = None
    ) -> bytes:
        streams = streams or range(self.streams)
        return struct.pack(
            "2P11i0P", nvrtc.address(self.cu_seqlens), tickets.data_ptr(), self.sequences, self.length,
            self.keys - self.length, self.window, self.heads // self.group, streams.start, len(streams), slots,
            min(group, len(streams)), min(last_group, len(streams)), self.copies,
        )  # fmt: skip

    def _launch(
        self, name: str, consumers: int, settings: dict[str, int], blocks: int, arguments: bytes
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
        function.launch(min(self.processors, blocks), arguments)
