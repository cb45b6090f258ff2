"""From the op's arguments to the chunks that the other kernels work on, and the gradients back.

A chunk is [TOKENS, BLOCK], with zeros beyond its sequence and the head's width, so those kernels need no masks.
`gates` is the sum of the log decays from the chunk's start, in base 2.
"""

import triton
import triton.language as tl

from primus_kernels._sequences.kernel import LOG2_E, load_tile, locate_chunk, store_tile


@triton.jit
def locate(cu_seqlens, sequences, length, HEADS: tl.constexpr, TOKENS: tl.constexpr):
    """This program's chunk, the row of its first token among [batch, length, heads], and how many tokens it has."""
    chunk = tl.program_id(0).to(tl.int64)
    row, _, end, start = locate_chunk(cu_seqlens, sequences, length, tl.program_id(0) // HEADS, TOKENS)
    return chunk, (row * length + start) * HEADS + chunk % HEADS, tl.minimum(end - start, TOKENS)


@triton.jit
def tile(chunk, ROWS: tl.constexpr, STEP: tl.constexpr, COLUMNS: tl.constexpr):
    """The offsets of the first columns of a chunk's [ROWS, STEP] matrix."""
    return chunk * (ROWS * STEP) + (tl.arange(0, ROWS)[:, None] * STEP + tl.arange(0, COLUMNS)[None, :])


@triton.jit
def _unit(x):
    x = x.to(tl.float32)
    inverse = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + 1e-6)
    return x * inverse, inverse


@triton.jit
def _log_decays(
    a,
    A_log,
    dt_bias,
    head,
    count,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """And their slope in `a`."""
    x = load_tile(a, HEADS * KEY_DIM, count, KEY_DIM, TOKENS, BLOCK).to(tl.float32)
    x += load_tile(dt_bias + head * KEY_DIM, KEY_DIM, 1, KEY_DIM, 1, BLOCK).to(tl.float32)
    small = tl.exp(-tl.abs(x))
    # 1 + small would round away most of a slow decay.
    log1p = tl.where(small < 0.01, small * (1.0 - small * (0.5 - small / 3)), tl.log(1.0 + small))
    rate = -tl.exp(tl.load(A_log + head).to(tl.float32))
    rate = tl.where(tl.arange(0, TOKENS)[:, None] < count, rate, 0.0)
    return rate * (tl.maximum(x, 0.0) + log1p), rate * tl.where(x < 0, small, 1.0) / (1.0 + small)


@triton.jit(do_not_specialize=["sequences", "length"])
def kda_inputs(
    q, k, a, b, A_log, dt_bias, queries, keys, gates, betas, cu_seqlens, sequences, length,
    HEADS: tl.constexpr, KEY_DIM: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    chunk, place, count = locate(cu_seqlens, sequences, length, HEADS, TOKENS)
    if count == 0:
        return
    token, own = tl.arange(0, TOKENS), tile(chunk, TOKENS, BLOCK, BLOCK)
    unit, _ = _unit(load_tile(q + place * KEY_DIM, HEADS * KEY_DIM, count, KEY_DIM, TOKENS, BLOCK))
    tl.store(queries + own, unit * KEY_DIM**-0.5)
    unit, _ = _unit(load_tile(k + place * KEY_DIM, HEADS * KEY_DIM, count, KEY_DIM, TOKENS, BLOCK))
    tl.store(keys + own, unit)
    decays, _ = _log_decays(
        a + place * KEY_DIM, A_log, dt_bias, chunk % HEADS, count, HEADS, KEY_DIM, TOKENS, BLOCK
    )
    tl.store(gates + own, tl.cumsum(decays * LOG2_E, 0))
    logit = tl.load(b + place + token * HEADS, token < count, other=0.0).to(tl.float32)
    tl.store(betas + chunk * TOKENS + token, tl.where(token < count, tl.sigmoid(logit), 0.0))


@triton.jit
def _unit_backward(x, dunit, dx, count, HEADS: tl.constexpr, KEY_DIM: tl.constexpr):
    unit, inverse = _unit(load_tile(x, HEADS * KEY_DIM, count, KEY_DIM, dunit.shape[0], dunit.shape[1]))
    store_tile(
        dx,
        HEADS * KEY_DIM,
        count,
        KEY_DIM,
        inverse * (dunit - unit * tl.sum(dunit * unit, 1, keep_dims=True)),
    )


@triton.jit(do_not_specialize=["sequences", "length"])
def kda_inputs_backward(
    q, k, a, A_log, dt_bias, betas, dqueries, dkeys, ddecays, dbetas, dq, dk, da, db, sums,
    cu_seqlens, sequences, length,
    HEADS: tl.constexpr, KEY_DIM: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr, TERMS: tl.constexpr,
):  # fmt: skip
    """`dbetas` has `TERMS` terms. `sums` gets each chunk's share of the gradients of `A_log` and `dt_bias`."""
    chunk, place, count = locate(cu_seqlens, sequences, length, HEADS, TOKENS)
    if count == 0:
        return
    token, own, corner = tl.arange(0, TOKENS), tile(chunk, TOKENS, BLOCK, BLOCK), place * KEY_DIM
    _unit_backward(
        q + corner, tl.load(dqueries + own).to(tl.float32) * KEY_DIM**-0.5, dq + corner, count, HEADS, KEY_DIM
    )
    _unit_backward(k + corner, tl.load(dkeys + own).to(tl.float32), dk + corner, count, HEADS, KEY_DIM)
    decays, slope = _log_decays(
        a + corner, A_log, dt_bias, chunk % HEADS, count, HEADS, KEY_DIM, TOKENS, BLOCK
    )
    upstream = tl.load(ddecays + own)
    store_tile(da + corner, HEADS * KEY_DIM, count, KEY_DIM, upstream * slope)
    sums += chunk * (2 * BLOCK) + tl.arange(0, BLOCK)
    tl.store(sums, tl.sum(upstream * decays, 0))
    tl.store(sums + BLOCK, tl.sum(upstream * slope, 0))
    dbeta = tl.zeros((TOKENS,), tl.float32)
    for term in tl.static_range(TERMS):
        dbeta += tl.load(dbetas + (chunk * TERMS + term) * TOKENS + token)
    beta = tl.load(betas + chunk * TOKENS + token)
    tl.store(db + place + token * HEADS, dbeta * beta * (1.0 - beta), token < count)
