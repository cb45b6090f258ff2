"""The Triton kernels that run before and after the CUDA kernels for Hopper. hopper.py has the buffers' layouts."""

import triton
import triton.language as tl

from primus_kernels._sequences.kernel import LOG2_E, locate_chunk


@triton.jit
def _locate_heads(
    cu_seqlens, sequences, length, HEADS: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr
):
    """For BLOCK heads of a chunk, return the indices into buffers by chunk and by token, each with its mask."""
    blocks: tl.constexpr = (HEADS + BLOCK - 1) // BLOCK
    slot, t = tl.program_id(0) // blocks, tl.arange(0, CHUNK)[None, :]
    head = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[:, None]
    row, _, end, start = locate_chunk(cu_seqlens, sequences, length, slot, CHUNK)
    place, token = slot.to(tl.int64) * HEADS + head, (row * length + start + t) * HEADS + head
    return place, head < HEADS, token, (head < HEADS) & (start + t < end)


@triton.jit(do_not_specialize=["sequences", "length"])
def recurrence_gates(
    g, beta, gates, cu_seqlens, sequences, length, HEADS: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr
):  # fmt: skip
    place, exists, token, inside = _locate_heads(cu_seqlens, sequences, length, HEADS, BLOCK, CHUNK)
    t = tl.arange(0, CHUNK)[None, :]
    c = tl.cumsum(tl.load(g + token, inside, other=0.0).to(tl.float32), 1) * LOG2_E
    c_last = tl.sum(tl.where(t == CHUNK - 1, c, 0.0), 1, keep_dims=True)
    gates += place * (4 * CHUNK) + t
    tl.store(gates, c, exists)
    tl.store(gates + CHUNK, tl.load(beta + token, inside, other=0.0).to(tl.float32), exists)
    tl.store(gates + 2 * CHUNK, tl.exp2(c), exists)
    tl.store(gates + 3 * CHUNK, tl.exp2(c_last - c), exists)


@triton.jit(do_not_specialize=["sequences", "length"])
def recurrence_gate_gradients(
    shares, dg, dbeta, dskip, cu_seqlens, sequences, length,
    HEADS: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr, PARTS: tl.constexpr, DELTA: tl.constexpr,
):  # fmt: skip
    place, _, token, inside = _locate_heads(cu_seqlens, sequences, length, HEADS, BLOCK, CHUNK)
    shares += place * (PARTS * 3 * CHUNK) + tl.arange(0, CHUNK)[None, :]
    used = tl.max(inside.to(tl.int32), 1, keep_dims=True) > 0
    dc = tl.zeros((BLOCK, CHUNK), tl.float32)
    dc_last, dstrength, dpassed = dc, dc, dc
    for part in tl.static_range(PARTS):
        dc += tl.load(shares + 3 * part * CHUNK, used, other=0.0)
        dc_last += tl.load(shares + (3 * part + 1) * CHUNK, used, other=0.0)
        scalar = tl.load(shares + (3 * part + 2) * CHUNK, used, other=0.0)
        if DELTA or part % 2 == 1:
            dstrength += scalar
        else:
            dpassed += scalar
    # g_t is part of every c from t on.
    tl.store(dg + token, tl.sum(dc_last + dc, 1, keep_dims=True) - tl.cumsum(dc, 1) + dc, inside)
    tl.store(dbeta + token, dstrength, inside)
    if dskip is not None:
        tl.store(dskip + token, dpassed, inside)
