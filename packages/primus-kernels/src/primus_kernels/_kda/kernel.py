"""One chunk, with S the state before it and G its summed log decays:

    A(x)[i, j] = Σ x[i] · k[j] · exp(G[i] - G[j]), over the channels, for j < i (and j = i, for q)
    T = (I + β · A(k))⁻¹          U = T β (V - (K · exp G) S)
    O = (Q · exp G) S + A(q) U    S' = exp(G[last]) · S + (K · exp(G[last] - G))' U

exp(G[i] - G[j]) cannot be split into exp(G[i]) and exp(-G[j]), which overflows. So the triangle is halved again and
again. Each pair lies across the middle m of exactly one block, and there exp(G[i] - G[m]) and exp(G[m] - G[j]) are
both at most 1. All blocks of one size are one matmul under a mask, and T is built up over the same blocks.
"""

import triton
import triton.language as tl

from primus_kernels._kda.inputs_kernel import locate, tile
from primus_kernels._sequences.kernel import load_tile, locate_sequence, store_tile

_VARYING = ["sequences", "length"]


@triton.jit
def _across(level, TOKENS: tl.constexpr):
    """The pairs whose row is in the second half of a block of `2 << level` tokens, and whose column is in the first."""
    row, column = tl.arange(0, TOKENS)[:, None] >> level, tl.arange(0, TOKENS)[None, :] >> level
    return (row == column + 1) & (row & 1 == 1)


@triton.jit
def _to_middle(corner, gate, level, STEP: tl.constexpr):
    """The decay between each token and the last one of its block's first half."""
    middle = (tl.arange(0, gate.shape[0]) >> level >> 1 << 1 << level) + (1 << level) - 1
    return tl.exp2(
        -tl.abs(gate - tl.load(corner + (middle[:, None] * STEP + tl.arange(0, gate.shape[1])[None, :])))
    )


@triton.jit
def _last(gates, chunk, TOKENS: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.load(gates + (chunk * TOKENS + TOKENS - 1) * BLOCK + tl.arange(0, COLUMNS))


@triton.jit(do_not_specialize=_VARYING)
def kda_pairs(
    queries, keys, gates, betas, reads, overlaps, inverses, cu_seqlens, sequences, length,
    HEADS: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr, PART: tl.constexpr, LEVELS: tl.constexpr,
    PRECISION: tl.constexpr, FP32_PRECISION: tl.constexpr,
):  # fmt: skip
    """A(q) into `reads`, A(k) into `overlaps` and T into `inverses`."""
    chunk, _, count = locate(cu_seqlens, sequences, length, HEADS, TOKENS)
    if count == 0:
        return
    token = tl.arange(0, TOKENS)
    diagonal = token[:, None] == token[None, :]
    read, overlap = tl.zeros((TOKENS, TOKENS), tl.float32), tl.zeros((TOKENS, TOKENS), tl.float32)
    for first in range(0, BLOCK, PART):
        own = tile(chunk, TOKENS, BLOCK, PART) + first
        q, k, gate = tl.load(queries + own), tl.load(keys + own), tl.load(gates + own)
        read += tl.where(diagonal, tl.sum(q.to(tl.float32) * k.to(tl.float32), 1)[:, None], 0.0)
        for level in range(LEVELS):
            decay = _to_middle(gates + chunk * (TOKENS * BLOCK) + first, gate, level, BLOCK)
            near_q, near_k = (q * decay).to(q.dtype), (k * decay).to(k.dtype)
            across = _across(level, TOKENS)
            read += tl.where(across, tl.dot(near_q, tl.trans(near_k), input_precision=PRECISION), 0.0)
            overlap += tl.where(across, tl.dot(near_k, tl.trans(near_k), input_precision=PRECISION), 0.0)
    square = tile(chunk, TOKENS, TOKENS, TOKENS)
    tl.store(reads + square, read)
    tl.store(overlaps + square, overlap)
    lower = overlap * tl.load(betas + chunk * TOKENS + token)[:, None]
    inverse = tl.where(diagonal, 1.0, tl.where(_across(0, TOKENS), -lower, 0.0))
    for level in range(1, LEVELS):
        corner = tl.dot(inverse, tl.where(_across(level, TOKENS), lower, 0.0), input_precision=FP32_PRECISION)
        inverse -= tl.dot(corner, inverse, input_precision=FP32_PRECISION)
    tl.store(inverses + square, inverse)


@triton.jit(do_not_specialize=_VARYING)
def kda_operands(
    queries, keys, gates, betas, inverses, v, from_start, to_end, erases, updates, cu_seqlens, sequences, length,
    HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr, PART: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """What the scans multiply by: Q · exp G, K · exp(G[last] - G), T β (K · exp G), and T β V, from which U starts."""
    chunk, place, count = locate(cu_seqlens, sequences, length, HEADS, TOKENS)
    if count == 0:
        return
    first = tl.program_id(1) * PART
    own = tile(chunk, TOKENS, BLOCK, PART) + first
    k, gate = tl.load(keys + own), tl.load(gates + own)
    beta = tl.load(betas + chunk * TOKENS + tl.arange(0, TOKENS))[:, None]
    inverse, decay = tl.load(inverses + tile(chunk, TOKENS, TOKENS, TOKENS)), tl.exp2(gate)
    tl.store(from_start + own, tl.load(queries + own) * decay)
    tl.store(to_end + own, k * tl.exp2(_last(gates + first, chunk, TOKENS, BLOCK, PART)[None, :] - gate))
    tl.store(erases + own, tl.dot(inverse, (k * decay * beta).to(k.dtype), input_precision=PRECISION))
    values = load_tile(
        v + place * VALUE_DIM + first, HEADS * VALUE_DIM, count, VALUE_DIM - first, TOKENS, PART
    )
    tl.store(updates + own, tl.dot(inverse, (values * beta).to(k.dtype), input_precision=PRECISION))


@triton.jit(do_not_specialize=_VARYING)
def kda_scan(
    gates, reads, from_start, to_end, erases, updates, out, states, solved, cu_seqlens, sequences, length,
    HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr, PART: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """Carries `PART` columns of a head's state. Writes O, or for the backward each S and U."""
    head, first = tl.program_id(0) % HEADS, tl.program_id(1) * PART
    row, begin, end, slot = locate_sequence(cu_seqlens, length, tl.program_id(0) // HEADS, TOKENS)
    state = tl.zeros((BLOCK, PART), tl.float32)
    for step in range(tl.cdiv(end - begin, TOKENS)):
        chunk, start = (slot + step).to(tl.int64) * HEADS + head, begin + step * TOKENS
        whole, own = tile(chunk, TOKENS, BLOCK, BLOCK), tile(chunk, TOKENS, BLOCK, PART) + first
        before = state.to(updates.dtype.element_ty)
        update = tl.load(updates + own) - tl.dot(tl.load(erases + whole), before, input_precision=PRECISION)
        update = update.to(before.dtype)
        state *= tl.exp2(_last(gates, chunk, TOKENS, BLOCK, BLOCK))[:, None]
        state = tl.dot(tl.trans(tl.load(to_end + whole)), update, state, input_precision=PRECISION)
        if out is None:
            tl.store(states + tile(chunk, BLOCK, BLOCK, PART) + first, before)
            tl.store(solved + own, update)
        else:
            result = tl.dot(tl.load(from_start + whole), before, input_precision=PRECISION)
            read = tl.load(reads + tile(chunk, TOKENS, TOKENS, TOKENS))
            result = tl.dot(read, update, result, input_precision=PRECISION)
            corner = out + ((row * length + start) * HEADS + head) * VALUE_DIM + first
            store_tile(corner, HEADS * VALUE_DIM, end - start, VALUE_DIM - first, result)


@triton.jit(do_not_specialize=_VARYING)
def kda_scan_backward(
    gates, reads, from_start, to_end, erases, dout, dstates, dsolved, cu_seqlens, sequences, length,
    HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr, PART: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """The gradients of each S' and U."""
    head, first = tl.program_id(0) % HEADS, tl.program_id(1) * PART
    row, begin, end, slot = locate_sequence(cu_seqlens, length, tl.program_id(0) // HEADS, TOKENS)
    dstate, steps = tl.zeros((BLOCK, PART), tl.float32), tl.cdiv(end - begin, TOKENS)
    for done in range(steps):
        step = steps - 1 - done
        chunk, start = (slot + step).to(tl.int64) * HEADS + head, begin + step * TOKENS
        whole, after = tile(chunk, TOKENS, BLOCK, BLOCK), dstate.to(dstates.dtype.element_ty)
        corner = dout + ((row * length + start) * HEADS + head) * VALUE_DIM + first
        upstream = load_tile(corner, HEADS * VALUE_DIM, end - start, VALUE_DIM - first, TOKENS, PART)
        read = tl.load(reads + tile(chunk, TOKENS, TOKENS, TOKENS))
        dupdate = tl.dot(tl.trans(read), upstream, input_precision=PRECISION)
        dupdate = tl.dot(tl.load(to_end + whole), after, dupdate, input_precision=PRECISION)
        tl.store(dstates + tile(chunk, BLOCK, BLOCK, PART) + first, after)
        tl.store(dsolved + tile(chunk, TOKENS, BLOCK, PART) + first, dupdate)
        dstate *= tl.exp2(_last(gates, chunk, TOKENS, BLOCK, BLOCK))[:, None]
        dstate = tl.dot(tl.trans(tl.load(from_start + whole)), upstream, dstate, input_precision=PRECISION)
        erase = tl.trans(tl.load(erases + whole))
        dstate = tl.dot(erase, (-dupdate).to(after.dtype), dstate, input_precision=PRECISION)


@triton.jit(do_not_specialize=_VARYING)
def kda_values_backward(
    v, dout, betas, overlaps, inverses, solved, dsolved, dscaled, dv, dreads, doverlaps, dbetas,
    cu_seqlens, sequences, length,
    HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr, PART: tl.constexpr,
    TERMS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """With Y = T' dU, which goes to `dscaled`: dV = β Y, dA(q) = dO U' and dA(k) = -β Y U'."""
    chunk, place, count = locate(cu_seqlens, sequences, length, HEADS, TOKENS)
    if count == 0:
        return
    token, square = tl.arange(0, TOKENS), tile(chunk, TOKENS, TOKENS, TOKENS)
    beta, inverse = tl.load(betas + chunk * TOKENS + token)[:, None], tl.trans(tl.load(inverses + square))
    dread, dlower = tl.zeros((TOKENS, TOKENS), tl.float32), tl.zeros((TOKENS, TOKENS), tl.float32)
    dbeta = tl.zeros((TOKENS,), tl.float32)
    for first in tl.static_range(0, BLOCK, PART):
        own, corner = tile(chunk, TOKENS, BLOCK, PART) + first, place * VALUE_DIM + first
        y = tl.dot(inverse, tl.load(dsolved + own), input_precision=PRECISION)
        tl.store(dscaled + own, y)
        store_tile(dv + corner, HEADS * VALUE_DIM, count, VALUE_DIM - first, y * beta)
        dbeta += tl.sum(
            y * load_tile(v + corner, HEADS * VALUE_DIM, count, VALUE_DIM - first, TOKENS, PART), 1
        )
        update = tl.trans(tl.load(solved + own))
        upstream = load_tile(dout + corner, HEADS * VALUE_DIM, count, VALUE_DIM - first, TOKENS, PART)
        dread = tl.dot(upstream, update, dread, input_precision=PRECISION)
        dlower = tl.dot((-y).to(update.dtype), update, dlower, input_precision=PRECISION)
    tl.store(dreads + square, dread)
    tl.store(doverlaps + square, dlower * beta)
    tl.store(
        dbetas + chunk * (TERMS * TOKENS) + token, dbeta + tl.sum(dlower * tl.load(overlaps + square), 1)
    )


@triton.jit(do_not_specialize=_VARYING)
def kda_keys_backward(
    queries, keys, gates, betas, dout, states, dstates, solved, dscaled, dreads, doverlaps,
    dqueries, dkeys, ddecays, dbetas, cu_seqlens, sequences, length,
    HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr, PART: tl.constexpr,
    TERMS: tl.constexpr, LEVELS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """For `PART` channels. An operand that is multiplied by exp(±G) gives G ± itself times its gradient."""
    chunk, place, count = locate(cu_seqlens, sequences, length, HEADS, TOKENS)
    if count == 0:
        return
    token, first = tl.arange(0, TOKENS), tl.program_id(1) * PART
    dq, dk = tl.zeros((TOKENS, PART), tl.float32), tl.zeros((TOKENS, PART), tl.float32)
    recalled, kept = tl.zeros((TOKENS, PART), tl.float32), tl.zeros((PART,), tl.float32)
    for column in range(0, BLOCK, PART):
        block = (chunk * BLOCK + first) * BLOCK + tile(0, PART, BLOCK, PART) + column
        state, dstate = tl.load(states + block), tl.load(dstates + block)
        values = tile(chunk, TOKENS, BLOCK, PART) + column
        upstream = load_tile(
            dout + place * VALUE_DIM + column, HEADS * VALUE_DIM, count, VALUE_DIM - column, TOKENS, PART
        )
        dq = tl.dot(upstream, tl.trans(state), dq, input_precision=PRECISION)
        recalled = tl.dot(tl.load(dscaled + values), tl.trans(state), recalled, input_precision=PRECISION)
        dk = tl.dot(tl.load(solved + values), tl.trans(dstate), dk, input_precision=PRECISION)
        kept += tl.sum(state.to(tl.float32) * dstate.to(tl.float32), 1)
    own, square = tile(chunk, TOKENS, BLOCK, PART) + first, tile(chunk, TOKENS, TOKENS, TOKENS)
    q, k, gate = tl.load(queries + own), tl.load(keys + own), tl.load(gates + own)
    last, decay = _last(gates + first, chunk, TOKENS, BLOCK, PART), tl.exp2(gate)
    dq, dk, recalled = dq * decay, dk * tl.exp2(last[None, :] - gate), -recalled * decay
    tl.store(dbetas + (chunk * TERMS + 1 + tl.program_id(1)) * TOKENS + token, tl.sum(recalled * k, 1))
    recalled *= tl.load(betas + chunk * TOKENS + token)[:, None]
    # The last token's key does not decay. Its two terms would cancel, and leave only their rounding.
    carried = tl.where(token[:, None] < count - 1, dk * k, 0.0)
    dlast = tl.sum(carried, 0) + kept * tl.exp2(last)
    dgate = dq * q + recalled * k - carried + tl.where(token[:, None] == count - 1, dlast[None, :], 0.0)
    dread, doverlap = tl.load(dreads + square), tl.load(doverlaps + square)
    itself = tl.load(dreads + chunk * (TOKENS * TOKENS) + token * (TOKENS + 1)).to(tl.float32)[:, None]
    dq, dk = dq + itself * k, dk + recalled + itself * q
    for level in range(LEVELS):
        decay = _to_middle(gates + chunk * (TOKENS * BLOCK) + first, gate, level, BLOCK)
        near_q, near_k = (q * decay).to(q.dtype), (k * decay).to(k.dtype)
        across = _across(level, TOKENS)
        of_q, of_k = tl.where(across, dread, 0.0).to(q.dtype), tl.where(across, doverlap, 0.0).to(q.dtype)
        dnear_q = tl.dot(of_q, near_k, input_precision=PRECISION)
        # At one level a token is only a row or only a column, so one sum holds both.
        dnear_k = tl.dot(of_k, near_k, input_precision=PRECISION)
        dnear_k = tl.dot(tl.trans(of_q), near_q, dnear_k, input_precision=PRECISION)
        dnear_k = tl.dot(tl.trans(of_k), near_k, dnear_k, input_precision=PRECISION)
        dq, dk = dq + dnear_q * decay, dk + dnear_k * decay
        dgate += dnear_q * near_q + tl.where(token[:, None] >> level & 1 == 1, dnear_k, -dnear_k) * near_k
    tl.store(dqueries + own, dq)
    tl.store(dkeys + own, dk)
    tl.store(ddecays + own, tl.cumsum(dgate, 0, reverse=True))
