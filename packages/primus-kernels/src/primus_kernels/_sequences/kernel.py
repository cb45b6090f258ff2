"""Finds a program's chunk of tokens, and moves tiles that may overhang it.

No chunk spans two sequences. Packed sequence n owns the slots from `cu_seqlens[n] // CHUNK + n` on. That
leaves room for all its chunks and wastes at most one slot, so the grid follows from shapes alone and nothing
is read back to the host.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def locate_sequence(cu_seqlens, length, sequence, CHUNK: tl.constexpr):
    """Return a sequence's batch row, its first token and its end within that row, and its first slot."""
    if cu_seqlens is None:
        row, first, end = sequence, length * 0, length
        slot = sequence * tl.cdiv(length, CHUNK)
    else:
        row = sequence * 0
        first = tl.load(cu_seqlens + sequence).to(tl.int32)
        end = tl.load(cu_seqlens + sequence + 1).to(tl.int32)
        slot = first // CHUNK + sequence
    return row.to(tl.int64), first, end, slot


@triton.jit
def locate_chunk(cu_seqlens, sequences, length, slot, CHUNK: tl.constexpr):
    """Return a slot's batch row, the bounds of its sequence and its own first token: `end` if unused."""
    if cu_seqlens is None:
        sequence = slot // tl.cdiv(length, CHUNK)
    else:
        sequence, above = slot * 0, sequences
        while above - sequence > 1:
            middle = (sequence + above) // 2
            reached = tl.load(cu_seqlens + middle) // CHUNK + middle <= slot
            sequence, above = tl.where(reached, middle, sequence), tl.where(reached, above, middle)
    row, first, end, first_slot = locate_sequence(cu_seqlens, length, sequence, CHUNK)
    return row, first, end, tl.minimum(first + (slot - first_slot) * CHUNK, end)


@triton.jit
def load_tile(corner, step, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Load [ROWS, COLUMNS] elements whose rows lie `step` apart, with zeros beyond `rows` and `columns`."""
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return tl.load(corner + (row * step + column), (row < rows) & (column < columns), other=0.0)


@triton.jit
def store_tile(corner, step, rows, columns, tile):
    row, column = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    tl.store(
        corner + (row * step + column), tile.to(corner.dtype.element_ty), (row < rows) & (column < columns)
    )


@triton.jit(debug=True, do_not_specialize=["sequences", "length", "longest"])
def check_boundaries(cu_seqlens, sequences, length, longest, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    index = tl.minimum(index, sequences - 1)
    first, end = tl.load(cu_seqlens + index), tl.load(cu_seqlens + index + 1)
    valid = (first <= end) & ((index > 0) | (first == 0)) & ((index < sequences - 1) | (end == length))
    tl.device_assert(valid, "cu_seqlens must start at 0, never decrease and end at the number of tokens")
    tl.device_assert(~valid | (end - first <= longest), "a sequence is longer than max_seqlen")
