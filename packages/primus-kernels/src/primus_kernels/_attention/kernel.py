"""Tiled causal attention with an online softmax, in base 2. No score reaches memory.

Query i stands at key position i + shift, and sees the `window` keys of its sequence that end there. A program
visits only the tiles that hold a visible pair: first those with nothing to hide, then the edges with a mask.
The gradient of the queries and that of the keys and values have a kernel each, so there are no atomics.

`lse` and `delta` are [batch, heads, length]: each query's log-sum-exp in base 2, and rowsum(dO * O).
"""

import triton
import triton.language as tl

from primus_kernels._sequences.kernel import LOG2_E, load_tile, locate_chunk, store_tile

_VARYING = ["sequences", "length", "shift", "window"]
_VARYING += [f"{tensor}_{stride}" for tensor in "qkv" for stride in ("row", "step", "head")]


@triton.jit
def _plan(low, high, clear_from, clear_to, BLOCK: tl.constexpr):
    """Cover [low, high) with tiles. Return how many precede the clear span, lie within it, and do not."""
    tiles = tl.cdiv(tl.maximum(high - low, 0), BLOCK)
    leading = tl.minimum(tl.cdiv(tl.maximum(clear_from - low, 0), BLOCK), tiles)
    clear = tl.maximum((tl.minimum(clear_to, high) - low) // BLOCK - leading, 0)
    return leading, clear, tiles - clear


@triton.jit
def _plan_keys(first, end, position, window, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    low, high = tl.maximum(first, position - window + 1), tl.minimum(position + QUERIES, end)
    leading, clear, edges = _plan(low, high, high - window, position + 1, KEYS)
    return low, high, leading, clear, edges


@triton.jit
def _tile_index(visit, leading, clear, EDGE: tl.constexpr):
    return tl.where(visit < leading, visit, visit + clear) if EDGE else visit + leading


@triton.jit
def _logits(products, distance, window, scale, softcap, EDGE: tl.constexpr):
    """Return logits, the factor that takes them to base 2, and the slope of the soft cap."""
    if softcap is None:
        logits, factor, slope = products, scale * LOG2_E, 1.0
    else:
        # tanh, from instructions that every chip has
        root = tl.rsqrt(0.5 + tl.exp2(products * (2 * LOG2_E * scale / softcap) - 1.0))
        logits = 1.0 - root * root
        factor, slope = softcap * LOG2_E, 1.0 - logits * logits
    if EDGE:
        logits = tl.where((distance >= 0) & (distance < window), logits, float("-inf"))
    return logits, factor, slope


@triton.jit(do_not_specialize=_VARYING)
def attention_forward(
    q, k, v, sinks, out, lse, scale, softcap, cu_seqlens, sequences, length, shift, window,
    q_row, q_step, q_head, k_row, k_step, k_head, v_row, v_step, v_head,
    ALIGN: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    program = (
        tl.num_programs(0) - 1 - tl.program_id(0)
    )  # late queries have the most keys, so they start first
    head = (program % HEADS).to(tl.int64)
    row, first, end, start = locate_chunk(cu_seqlens, sequences, length, program // HEADS, QUERIES)
    if start == end:
        return
    q += (row * q_row + head * q_head + start.to(tl.int64) * q_step) * ALIGN
    k += (row * k_row + head // GROUP * k_head) * ALIGN
    v += (row * v_row + head // GROUP * v_head) * ALIGN
    queries = load_tile(q, q_step * ALIGN, end - start, KEY_DIM, QUERIES, KEY_BLOCK)
    i, j = tl.arange(0, QUERIES), tl.arange(0, KEYS)

    # A finite start keeps a row that sees nothing in its first tile from computing inf - inf.
    peak, mass = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
    if sinks is not None:
        peak, mass = tl.maximum(peak, tl.load(sinks + head).to(tl.float32) * LOG2_E), mass + 1.0
    total = tl.zeros((QUERIES, VALUE_BLOCK), tl.float32)
    low, high, leading, clear, edges = _plan_keys(first, end + shift, start + shift, window, QUERIES, KEYS)
    for EDGE in tl.static_range(2):
        for visit in range(edges if EDGE else clear):
            at = low + _tile_index(visit, leading, clear, EDGE) * KEYS
            count, offset = high - at if EDGE else KEYS, at.to(tl.int64) * ALIGN
            keys = load_tile(k + offset * k_step, k_step * ALIGN, count, KEY_DIM, KEYS, KEY_BLOCK)
            values = load_tile(v + offset * v_step, v_step * ALIGN, count, VALUE_DIM, KEYS, VALUE_BLOCK)
            products = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
            distance = (start + shift - at + i)[:, None] - j[None, :]
            logits, factor, _ = _logits(products, distance, window, scale, softcap, EDGE)
            higher = tl.maximum(peak, tl.max(logits, 1) * factor)
            weights, shrink = tl.exp2(logits * factor - higher[:, None]), tl.exp2(peak - higher)
            peak, mass = higher, mass * shrink + tl.sum(weights, 1)
            total = tl.dot(
                weights.to(values.dtype), values, total * shrink[:, None], input_precision=PRECISION
            )

    mass = tl.where(i < end - start, mass, 1.0)
    out += ((row * length + start) * HEADS + head) * VALUE_DIM
    store_tile(out, HEADS * VALUE_DIM, end - start, VALUE_DIM, total * (1.0 / mass)[:, None])
    tl.store(lse + (row * HEADS + head) * length + start + i, peak + tl.log2(mass), i < end - start)


@triton.jit(do_not_specialize=_VARYING)
def attention_backward_queries(
    q, k, v, out, dout, lse, delta, dq, scale, softcap, cu_seqlens, sequences, length, shift, window,
    q_row, q_step, q_head, k_row, k_step, k_head, v_row, v_step, v_head,
    ALIGN: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """dQ = scale (P * (dO V' - delta)) K. Also writes `delta`."""
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    head = (program % HEADS).to(tl.int64)
    row, first, end, start = locate_chunk(cu_seqlens, sequences, length, program // HEADS, QUERIES)
    if start == end:
        return
    i, j, rows = tl.arange(0, QUERIES), tl.arange(0, KEYS), end - start
    place, statistic = (row * length + start) * HEADS + head, (row * HEADS + head) * length + start + i
    upstream = load_tile(dout + place * VALUE_DIM, HEADS * VALUE_DIM, rows, VALUE_DIM, QUERIES, VALUE_BLOCK)
    result = load_tile(out + place * VALUE_DIM, HEADS * VALUE_DIM, rows, VALUE_DIM, QUERIES, VALUE_BLOCK)
    mean = tl.sum(upstream.to(tl.float32) * result.to(tl.float32), 1)
    tl.store(delta + statistic, mean, i < rows)
    normalizer = tl.load(lse + statistic, i < rows, other=0.0)
    q += (row * q_row + head * q_head + start.to(tl.int64) * q_step) * ALIGN
    k += (row * k_row + head // GROUP * k_head) * ALIGN
    v += (row * v_row + head // GROUP * v_head) * ALIGN
    queries = load_tile(q, q_step * ALIGN, rows, KEY_DIM, QUERIES, KEY_BLOCK)

    total = tl.zeros((QUERIES, KEY_BLOCK), tl.float32)
    low, high, leading, clear, edges = _plan_keys(first, end + shift, start + shift, window, QUERIES, KEYS)
    for EDGE in tl.static_range(2):
        for visit in range(edges if EDGE else clear):
            at = low + _tile_index(visit, leading, clear, EDGE) * KEYS
            count, offset = high - at if EDGE else KEYS, at.to(tl.int64) * ALIGN
            keys = load_tile(k + offset * k_step, k_step * ALIGN, count, KEY_DIM, KEYS, KEY_BLOCK)
            values = load_tile(v + offset * v_step, v_step * ALIGN, count, VALUE_DIM, KEYS, VALUE_BLOCK)
            products = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
            dweights = tl.dot(upstream, tl.trans(values), input_precision=PRECISION)
            distance = (start + shift - at + i)[:, None] - j[None, :]
            logits, factor, slope = _logits(products, distance, window, scale, softcap, EDGE)
            dlogits = tl.exp2(logits * factor - normalizer[:, None]) * (dweights - mean[:, None]) * slope
            total = tl.dot(dlogits.to(keys.dtype), keys, total, input_precision=PRECISION)
    store_tile(dq + place * KEY_DIM, HEADS * KEY_DIM, rows, KEY_DIM, total * scale)


@triton.jit(do_not_specialize=_VARYING)
def attention_backward_keys(
    q, k, v, dout, lse, delta, dk, dv, scale, softcap, cu_seqlens, sequences, length, shift, window,
    q_row, q_step, q_head, k_row, k_step, k_head, v_row, v_step, v_head,
    ALIGN: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """dV = P' dO and dK = scale (P * (dO V' - delta))' Q, summed over the query heads that share them."""
    KEY_HEADS: tl.constexpr = HEADS // GROUP
    slot, key_head = tl.program_id(0) // KEY_HEADS, (tl.program_id(0) % KEY_HEADS).to(tl.int64)
    row, first, end, start = locate_chunk(cu_seqlens, sequences, length + shift, slot, KEYS)
    if start == end:
        return
    k += (row * k_row + key_head * k_head + start.to(tl.int64) * k_step) * ALIGN
    v += (row * v_row + key_head * v_head + start.to(tl.int64) * v_step) * ALIGN
    keys = load_tile(k, k_step * ALIGN, end - start, KEY_DIM, KEYS, KEY_BLOCK)
    values = load_tile(v, v_step * ALIGN, end - start, VALUE_DIM, KEYS, VALUE_BLOCK)
    i, j = tl.arange(0, QUERIES), tl.arange(0, KEYS)

    dkeys, dvalues = tl.zeros((KEYS, KEY_BLOCK), tl.float32), tl.zeros((KEYS, VALUE_BLOCK), tl.float32)
    low, high = tl.maximum(start, first + shift), tl.minimum(start + KEYS - 1 + window, end)
    leading, clear, edges = _plan(low, high, start + KEYS - 1, start + window, QUERIES)
    for EDGE in tl.static_range(2):
        # One loop over tiles and heads, so that a short window still fills the pipeline.
        for visit in range((edges if EDGE else clear) * GROUP):
            at = low + _tile_index(visit // GROUP, leading, clear, EDGE) * QUERIES
            head, token = key_head * GROUP + visit % GROUP, (at - shift).to(tl.int64)
            count = high - at if EDGE else QUERIES
            corner = q + (row * q_row + head * q_head + token * q_step) * ALIGN
            queries = load_tile(corner, q_step * ALIGN, count, KEY_DIM, QUERIES, KEY_BLOCK)
            dcorner = dout + ((row * length + token) * HEADS + head) * VALUE_DIM
            upstream = load_tile(dcorner, HEADS * VALUE_DIM, count, VALUE_DIM, QUERIES, VALUE_BLOCK)
            statistic = (row * HEADS + head) * length + token
            normalizer = tl.load(lse + statistic + i, i < count, other=0.0)
            mean = tl.load(delta + statistic + i, i < count, other=0.0)
            products = tl.dot(keys, tl.trans(queries), input_precision=PRECISION)
            dweights = tl.dot(values, tl.trans(upstream), input_precision=PRECISION)
            distance = (at - start + i)[None, :] - j[:, None]
            logits, factor, slope = _logits(products, distance, window, scale, softcap, EDGE)
            weights = tl.exp2(logits * factor - normalizer[None, :])
            dvalues = tl.dot(weights.to(upstream.dtype), upstream, dvalues, input_precision=PRECISION)
            dlogits = weights * (dweights - mean[None, :]) * slope
            dkeys = tl.dot(dlogits.to(queries.dtype), queries, dkeys, input_precision=PRECISION)
    place = (row * (length + shift) + start) * KEY_HEADS + key_head
    store_tile(dk + place * KEY_DIM, KEY_HEADS * KEY_DIM, end - start, KEY_DIM, dkeys * scale)
    store_tile(dv + place * VALUE_DIM, KEY_HEADS * VALUE_DIM, end - start, VALUE_DIM, dvalues)
