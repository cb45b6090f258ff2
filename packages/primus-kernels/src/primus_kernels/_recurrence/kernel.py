"""The recurrence, for one head with state S [key_dim, value_dim]:

    S <- exp(g_t) S;   u_t = beta_t (v_t - S' k_t);   S <- S + k_t u_t';   o_t = scale S' q_t + skip v_t

Without DELTA, u_t = beta_t v_t, which is Mamba2. Over a chunk that starts from S, with c the running sum
of g, G_ij = exp(c_i - c_j) for i >= j, and vectors scaling rows:

    T = inverse(I + strictly_lower(beta K K' * G))       P = scale Q K' * G
    U = T beta (V - exp(c) K S)                          O = scale exp(c) Q S + P U
    S <- exp(c_last) S + K' exp(c_last - c) U

T and P need no state, so every chunk computes its own at once. The scans then work on transposes: each left
operand is the last matmul, still in registers, and each right operand streams in from memory.

Where both a computed matrix and its transpose are needed, each gets its own matmul. That saves a trip
through shared memory, and fla's kernels that Triton 3.6 miscompiles on Hopper take that trip.

Buffers by chunk are [slot, head, ...]: `gates` [2, CHUNK] holds c in base 2 and beta, `scores` and `inverses`
[CHUNK, CHUNK] hold P and T, and `states` [value_dim, key_dim] holds S' at the start of the chunk.
"""

import triton
import triton.language as tl

from primus_kernels._sequences.kernel import LOG2_E, load_tile, locate_chunk, locate_sequence, store_tile


@triton.jit
def _dot(left, right, total=None):
    return tl.dot(left, right, total, input_precision="ieee")  # the default would round fp32 inputs to tf32


@triton.jit
def _decay(later, earlier, visible):
    return tl.exp2(tl.where(visible, later - earlier, float("-inf")))


@triton.jit
def _load_gates(gates, chunk, CHUNK: tl.constexpr):
    """Return c, its last value and beta. Tokens past the end have g = beta = 0, which changes no state."""
    gates += chunk * (2 * CHUNK)
    t = tl.arange(0, CHUNK)
    return tl.load(gates + t), tl.load(gates + CHUNK - 1), tl.load(gates + CHUNK + t)


@triton.jit
def _load_square(squares, chunk, CHUNK: tl.constexpr):
    return load_tile(squares + chunk * (CHUNK * CHUNK), CHUNK, CHUNK, CHUNK, CHUNK, CHUNK)


@triton.jit
def _invert(lower, dtype: tl.constexpr, CHUNK: tl.constexpr):
    """inverse(I + lower), doubling the solved diagonal blocks: [[A, 0], [C, B]] has the corner -B⁻¹ C A⁻¹.

    Unlike a power series, this forms nothing larger than the result, however alike the keys are.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    for level in tl.static_range(1, 6):
        if (1 << level) < CHUNK:
            corners, blocks = tl.where((i ^ j) >> level == 1, -lower, 0.0).to(dtype), inverse.to(dtype)
            right = _dot(corners, blocks).to(dtype)
            inverse = _dot(blocks, right, inverse)
    return inverse


@triton.jit(do_not_specialize=["sequences", "length"])
def recurrence_prepare(
    q, k, g, beta, gates, scores, inverses, scale, cu_seqlens, sequences, length,
    Q_STEP: tl.constexpr, K_STEP: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr, DELTA: tl.constexpr, CHUNK: tl.constexpr, KEY_BLOCK: tl.constexpr,
):  # fmt: skip
    slot, head, chunk = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS, tl.program_id(0).to(tl.int64)
    row, _, end, start = locate_chunk(cu_seqlens, sequences, length, slot, CHUNK)
    token, count, t = row * length + start, end - start, tl.arange(0, CHUNK)
    c = tl.load(g + token * HEADS + head + t * HEADS, t < count, other=0.0).to(tl.float32)
    c = tl.cumsum(c, 0) * LOG2_E
    strength = tl.load(beta + token * HEADS + head + t * HEADS, t < count, other=0.0).to(tl.float32)
    tl.store(gates + chunk * (2 * CHUNK) + t, c)
    tl.store(gates + chunk * (2 * CHUNK) + CHUNK + t, strength)

    q += token * Q_STEP + head // GROUP * KEY_DIM
    k += token * K_STEP + head // GROUP * KEY_DIM
    qk, kk = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    for d in range(0, KEY_DIM, KEY_BLOCK):
        queries = load_tile(q + d, Q_STEP, count, KEY_DIM - d, CHUNK, KEY_BLOCK)
        keys = load_tile(k + d, K_STEP, count, KEY_DIM - d, CHUNK, KEY_BLOCK)
        qk = _dot(queries, tl.trans(keys), qk)
        if DELTA:
            kk = _dot(keys, tl.trans(keys), kk)
    between = _decay(c[:, None], c[None, :], t[:, None] >= t[None, :])
    store_tile(scores + chunk * (CHUNK * CHUNK), CHUNK, CHUNK, CHUNK, qk * between * scale)
    if DELTA:
        # A stable recurrence keeps these entries near 1, so fp16's three extra bits over bf16 come free.
        dtype: tl.constexpr = tl.float32 if k.dtype.element_ty == tl.float32 else tl.float16
        inverse = _invert(kk * between * strength[:, None], dtype, CHUNK)
        store_tile(inverses + chunk * (CHUNK * CHUNK), CHUNK, CHUNK, CHUNK, inverse)


@triton.jit(do_not_specialize=["length"])
def recurrence_scan(
    q, k, v, skip, gates, scores, inverses, out, states, scale, cu_seqlens, length,
    Q_STEP: tl.constexpr, K_STEP: tl.constexpr, V_STEP: tl.constexpr, HEADS: tl.constexpr,
    GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, DELTA: tl.constexpr,
    CHUNK: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Write O to `out`. Given `states`, replay for the backward pass instead: write those, and U to `out`."""
    blocks: tl.constexpr = (VALUE_DIM + VALUE_BLOCK - 1) // VALUE_BLOCK
    corner, stream = tl.program_id(0) % blocks * VALUE_BLOCK, tl.program_id(0) // blocks
    head, columns = stream % HEADS, VALUE_DIM - corner
    dtype: tl.constexpr = v.dtype.element_ty
    row, first, end, slot = locate_sequence(cu_seqlens, length, stream // HEADS, CHUNK)
    q, k = q + head // GROUP * KEY_DIM, k + head // GROUP * KEY_DIM
    v, out = v + head * VALUE_DIM + corner, out + head * VALUE_DIM + corner
    if skip is not None:
        passed = tl.load(skip + head).to(tl.float32)

    state = tl.zeros((VALUE_BLOCK, KEY_BLOCK), tl.float32)
    for index in tl.range(0, tl.cdiv(end - first, CHUNK), num_stages=STAGES):
        start, chunk = first + index * CHUNK, (slot + index).to(tl.int64) * HEADS + head
        token, count = row * length + start, end - start
        c, c_last, strength = _load_gates(gates, chunk, CHUNK)
        keys = load_tile(k + token * K_STEP, K_STEP, count, KEY_DIM, CHUNK, KEY_BLOCK)
        values = tl.trans(load_tile(v + token * V_STEP, V_STEP, count, columns, CHUNK, VALUE_BLOCK))
        rounded, since_start = state.to(dtype), tl.exp2(c)[None, :]
        if DELTA:
            recalled = _dot(rounded, tl.trans(keys))
            missing = ((values - recalled * since_start) * strength[None, :]).to(dtype)
            update = _dot(missing, tl.trans(_load_square(inverses, chunk, CHUNK)))
        else:
            update = values * strength[None, :]
        if states is None:
            queries = load_tile(q + token * Q_STEP, Q_STEP, count, KEY_DIM, CHUNK, KEY_BLOCK)
            result = _dot(rounded, tl.trans(queries)) * (since_start * scale)
            if skip is not None:
                result += values * passed
            score = tl.trans(_load_square(scores, chunk, CHUNK))
            result = _dot(update.to(dtype), score, result)
        else:
            store_tile(states + (chunk * VALUE_DIM + corner) * KEY_DIM, KEY_DIM, columns, KEY_DIM, rounded)
            result = update
        lasting = (update * tl.exp2(c_last - c)[None, :]).to(dtype)
        state = _dot(lasting, keys, state * tl.exp2(c_last))
        store_tile(
            out + token * (HEADS * VALUE_DIM), HEADS * VALUE_DIM, count, columns, tl.trans(result.to(dtype))
        )


@triton.jit(do_not_specialize=["length"])
def recurrence_scan_backward(
    q, k, dout, gates, scores, inverses, dz, dstates, scale, cu_seqlens, length,
    Q_STEP: tl.constexpr, K_STEP: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, DELTA: tl.constexpr, CHUNK: tl.constexpr,
    KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """From the last chunk to the first, write dS, the gradient of the state that leaves it, and dZ:

    dZ = T' (P' dO + exp(c_last - c) K dS)
    dS <- exp(c_last) dS + scale Q' exp(c) dO - K' exp(c) beta dZ
    """
    blocks: tl.constexpr = (VALUE_DIM + VALUE_BLOCK - 1) // VALUE_BLOCK
    STEP: tl.constexpr = HEADS * VALUE_DIM
    corner, stream = tl.program_id(0) % blocks * VALUE_BLOCK, tl.program_id(0) // blocks
    head, columns = stream % HEADS, VALUE_DIM - corner
    dtype: tl.constexpr = dout.dtype.element_ty
    row, first, end, slot = locate_sequence(cu_seqlens, length, stream // HEADS, CHUNK)
    q, k = q + head // GROUP * KEY_DIM, k + head // GROUP * KEY_DIM
    dout, dz = dout + head * VALUE_DIM + corner, dz + head * VALUE_DIM + corner

    dstate, chunks = tl.zeros((VALUE_BLOCK, KEY_BLOCK), tl.float32), tl.cdiv(end - first, CHUNK)
    for done in tl.range(0, chunks, num_stages=STAGES):
        index = chunks - 1 - done
        start, chunk = first + index * CHUNK, (slot + index).to(tl.int64) * HEADS + head
        token, count = row * length + start, end - start
        c, c_last, strength = _load_gates(gates, chunk, CHUNK)
        queries = load_tile(q + token * Q_STEP, Q_STEP, count, KEY_DIM, CHUNK, KEY_BLOCK)
        keys = load_tile(k + token * K_STEP, K_STEP, count, KEY_DIM, CHUNK, KEY_BLOCK)
        upstream = tl.trans(load_tile(dout + token * STEP, STEP, count, columns, CHUNK, VALUE_BLOCK))
        rounded, since_start = dstate.to(dtype), tl.exp2(c)[None, :]
        store_tile(dstates + (chunk * VALUE_DIM + corner) * KEY_DIM, KEY_DIM, columns, KEY_DIM, rounded)
        grad = _dot(rounded, tl.trans(keys)) * tl.exp2(c_last - c)[None, :]
        grad = _dot(upstream, _load_square(scores, chunk, CHUNK), grad)
        read = (upstream * (since_start * scale)).to(dtype)
        dstate = _dot(read, queries, dstate * tl.exp2(c_last))
        if DELTA:
            grad = _dot(grad.to(dtype), _load_square(inverses, chunk, CHUNK))
            recalled = (grad * (since_start * -strength[None, :])).to(dtype)
            dstate = _dot(recalled, keys, dstate)
        store_tile(dz + token * STEP, STEP, count, columns, tl.trans(grad.to(dtype)))


@triton.jit(do_not_specialize=["sequences", "length"])
def recurrence_gradients(
    q, k, v, skip, dout, gates, u, dz, states, dstates, dq, dk, dv, dg, dbeta, dskip, scale,
    cu_seqlens, sequences, length,
    Q_STEP: tl.constexpr, K_STEP: tl.constexpr, V_STEP: tl.constexpr, HEADS: tl.constexpr,
    GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, DELTA: tl.constexpr,
    CHUNK: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr,
):  # fmt: skip
    """Every input's gradient for one chunk and head, from matmuls with all the value columns at once.

    dP = scale dO U' * G                                M = strictly_lower(dZ U' * G)
    dQ = scale exp(c) dO S' + dP K                      dV = beta dZ + skip dO
    E = -exp(c) dZ S' - M K                             dbeta = rowsum(dZ * V) + rowsum(E * K)
    W = exp(c_last - c) U dS' + dP' Q - (beta M)' K     dK = beta E + W
    dc = rowsum(dQ * Q) + rowsum((beta E - W) * K), and c_last also gets what leaves with the state.
    """
    STEP: tl.constexpr = HEADS * VALUE_DIM
    dtype: tl.constexpr = v.dtype.element_ty
    slot, head, chunk = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS, tl.program_id(0).to(tl.int64)
    row, _, end, start = locate_chunk(cu_seqlens, sequences, length, slot, CHUNK)
    if start == end:
        return
    token, count, t = row * length + start, end - start, tl.arange(0, CHUNK)
    place = token * HEADS + head
    q, k = q + token * Q_STEP + head // GROUP * KEY_DIM, k + token * K_STEP + head // GROUP * KEY_DIM
    dq, dk = dq + place * KEY_DIM, dk + place * KEY_DIM
    states, dstates = states + chunk * (VALUE_DIM * KEY_DIM), dstates + chunk * (VALUE_DIM * KEY_DIM)
    c, c_last, strength = _load_gates(gates, chunk, CHUNK)
    upstream = load_tile(dout + place * VALUE_DIM, STEP, count, VALUE_DIM, CHUNK, VALUE_BLOCK)
    update = load_tile(u + place * VALUE_DIM, STEP, count, VALUE_DIM, CHUNK, VALUE_BLOCK)
    grad = load_tile(dz + place * VALUE_DIM, STEP, count, VALUE_DIM, CHUNK, VALUE_BLOCK)
    values = load_tile(v + token * V_STEP + head * VALUE_DIM, V_STEP, count, VALUE_DIM, CHUNK, VALUE_BLOCK)

    dstrength, dvalues = tl.sum(grad * values.to(tl.float32), 1), grad * strength[:, None]
    if skip is not None:
        dvalues += upstream * tl.load(skip + head).to(tl.float32)
        tl.store(dskip + place + t * HEADS, tl.sum(upstream * values.to(tl.float32), 1), t < count)
    store_tile(dv + place * VALUE_DIM, STEP, count, VALUE_DIM, dvalues)

    i, j = t[:, None], t[None, :]
    below = _decay(c[:, None], c[None, :], i >= j)
    dp = (_dot(upstream, tl.trans(update)) * below * scale).to(dtype)
    if DELTA:
        # With beta's mantissa in it, M rounds as `m_t` does, and their errors cancel in the sum for dg.
        mantissa = (strength.to(tl.int32, bitcast=True) & 0x7FFFFF | 0x3F800000).to(tl.float32, bitcast=True)
        m = _dot(grad, tl.trans(update))
        m = tl.where(i == j, 0.0, -m * below * mantissa[:, None]).to(dtype)
    above = _decay(c[None, :], c[:, None], i <= j)
    dp_t = (_dot(update, tl.trans(upstream)) * above * scale).to(dtype)
    if DELTA:
        m_t = _dot(update, tl.trans(grad))
        m_t = tl.where(i == j, 0.0, -m_t * above * strength[None, :]).to(dtype)

    since_start, until_end = tl.exp2(c)[:, None], tl.exp2(c_last - c)[:, None]
    dc, written = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)
    kept = tl.zeros((VALUE_BLOCK,), tl.float32)
    for d in range(0, KEY_DIM, KEY_BLOCK):
        state = load_tile(states + d, KEY_DIM, VALUE_DIM, KEY_DIM - d, VALUE_BLOCK, KEY_BLOCK)
        dstate = load_tile(dstates + d, KEY_DIM, VALUE_DIM, KEY_DIM - d, VALUE_BLOCK, KEY_BLOCK)
        queries = load_tile(q + d, Q_STEP, count, KEY_DIM - d, CHUNK, KEY_BLOCK)
        keys = load_tile(k + d, K_STEP, count, KEY_DIM - d, CHUNK, KEY_BLOCK)
        kept += tl.sum(state.to(tl.float32) * dstate.to(tl.float32), 1)
        dqueries = _dot(upstream, state) * (since_start * scale)
        dqueries = _dot(dp, keys, dqueries)
        dc += tl.sum(dqueries * queries, 1)
        store_tile(dq + d, HEADS * KEY_DIM, count, KEY_DIM - d, dqueries)
        dkeys = _dot(update, dstate) * until_end
        written += tl.sum(dkeys * keys, 1)
        dkeys = _dot(dp_t, queries, dkeys)
        if DELTA:
            dkeys = _dot(m_t, keys, dkeys)
        dc -= tl.sum(dkeys * keys, 1)
        if DELTA:
            dreads = _dot(grad, state) * (-since_start * mantissa[:, None])
            dreads = _dot(m, keys, dreads) * (1.0 / mantissa)[:, None]
            along = tl.sum(dreads * keys, 1)
            dstrength, dc = dstrength + along, dc + strength * along
            dkeys += dreads * strength[:, None]
        store_tile(dk + d, HEADS * KEY_DIM, count, KEY_DIM - d, dkeys)

    # g_t is part of every c from t on.
    dc_last = tl.sum(written + dc) + tl.sum(kept) * tl.exp2(c_last)
    tl.store(dg + place + t * HEADS, dc_last - tl.cumsum(dc, 0) + dc, t < count)
    tl.store(dbeta + place + t * HEADS, dstrength, t < count)
