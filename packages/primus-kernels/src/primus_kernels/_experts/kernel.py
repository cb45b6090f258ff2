"""What the grouped GEMMs leave undone."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["num_rows"])
def clear_unused_rows(
    y_ptr, offsets_ptr, num_rows, EXPERTS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """Set the rows after the last group, which the matmul does not write, to zero."""
    first = tl.maximum(tl.load(offsets_ptr + EXPERTS - 1), 0)
    for row in range(first + tl.program_id(0), num_rows, tl.num_programs(0)):
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            tl.store(y_ptr + tl.cast(row, tl.int64) * WIDTH + columns, 0.0, mask=columns < WIDTH)


@triton.jit
def add_expert_grads(
    total_ptr, dy_ptrs, x_ptrs, offsets_ptrs, OUT: tl.constexpr, IN: tl.constexpr, TILE: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    """total[e] += dy' x over the rows of expert e in each micro-batch. A program holds one tile of it in fp32."""
    down: tl.constexpr = (OUT + TILE - 1) // TILE
    across: tl.constexpr = (IN + TILE - 1) // TILE
    expert, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    outputs = tile // across * TILE + tl.arange(0, TILE)
    inputs = tile % across * TILE + tl.arange(0, TILE)
    total, count = tl.zeros((TILE, TILE), tl.float32), 0
    for batch in tl.static_range(len(offsets_ptrs)):
        first = tl.load(offsets_ptrs[batch] + expert - 1, expert > 0, other=0)
        end = tl.load(offsets_ptrs[batch] + expert)
        count += tl.maximum(end - first, 0)
        for start in range(first, end, ROWS):
            rows = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
            dy_place, x_place = dy_ptrs[batch] + rows * OUT, x_ptrs[batch] + rows * IN
            dy = tl.load(dy_place + outputs[None, :], (rows < end) & (outputs < OUT)[None, :], other=0.0)
            x = tl.load(x_place + inputs[None, :], (rows < end) & (inputs < IN)[None, :], other=0.0)
            total = tl.dot(tl.trans(dy), x, total, input_precision="ieee")
    if count > 0:
        place = total_ptr + expert.to(tl.int64) * (OUT * IN) + outputs[:, None] * IN + inputs[None, :]
        # Each element has one writer. An atomic adds in the cache, and needs no registers for the old values.
        tl.atomic_add(place, total, (outputs < OUT)[:, None] & (inputs < IN)[None, :], sem="relaxed")


@triton.jit(do_not_specialize=["num_slots"])
def describe_rows(
    rows_ptr, probs_ptr, tokens_ptr, factors_ptr, num_slots, TOP_K: tl.constexpr, BLOCK: tl.constexpr
):
    """Give each slot's row its token and its router's weight."""
    slots = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    rows = tl.load(rows_ptr + slots, slots < num_slots, other=-1)
    tl.store(tokens_ptr + rows, slots // TOP_K, rows >= 0)
    tl.store(factors_ptr + rows, tl.load(probs_ptr + slots, rows >= 0).to(tl.float32), rows >= 0)


@triton.jit(do_not_specialize=["num_slots"])
def sum_by_slot(sums_ptr, terms_ptr, rows_ptr, num_slots, TERMS: tl.constexpr, BLOCK: tl.constexpr):
    """Give each slot the sum of its row's terms."""
    slots = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    rows = tl.load(rows_ptr + slots, slots < num_slots, other=-1).to(tl.int64)
    sums = tl.zeros((BLOCK,), tl.float32)
    for term in range(TERMS):
        sums += tl.load(terms_ptr + rows * TERMS + term, rows >= 0, other=0.0)
    tl.store(sums_ptr + slots, sums, slots < num_slots)


@triton.jit
def _magnitudes(values):
    """As bits, which compare as their values do, with NaN above all."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit(do_not_specialize=["num_rows"])
def round_rows(
    x_ptr, factors_ptr, upstream_ptr, dfactors_ptr, rounded_ptr, scales_ptr, num_rows,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Round each row to FP8, over the least power of two that brings it below 256. `BLOCK` holds a whole row.

    With `factors_ptr`, x is [gate | up], each WIDTH wide, and the row is factor * SwiGLU. With `upstream_ptr` as
    well, it is the gradient of that for x.
    """
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    real, columns = rows < num_rows, tl.arange(0, BLOCK)[None, :]
    mask = real & (columns < WIDTH)
    if factors_ptr is None:
        values = tl.load(x_ptr + rows * WIDTH + columns, mask, other=0.0).to(tl.float32)
    else:
        factors = tl.load(factors_ptr + rows, real, other=0.0)
        gate = tl.load(x_ptr + rows * (2 * WIDTH) + columns, mask, other=0.0).to(tl.float32)
        up = tl.load(x_ptr + rows * (2 * WIDTH) + WIDTH + columns, mask, other=0.0).to(tl.float32)
        s = tl.fdiv(1.0, 1.0 + tl.exp2(gate * -1.44269504))
        if upstream_ptr is None:
            values = factors * gate * s * up
        else:
            scaled = s * tl.load(upstream_ptr + rows * WIDTH + columns, mask, other=0.0).to(tl.float32)
            tl.store(dfactors_ptr + rows, tl.sum(scaled * gate * up, 1, keep_dims=True), real)
            values, dup = factors * scaled * up * (1.0 + gate * (1.0 - s)), factors * scaled * gate
    peak = _magnitudes(values)
    if upstream_ptr is not None:
        peak = tl.maximum(peak, _magnitudes(dup))
    exponent = tl.max(peak, 1, keep_dims=True) >> 23
    biased = tl.maximum(exponent - 7, 1)
    scales = tl.where(exponent == 255, float("nan"), (biased << 23).to(tl.float32, bitcast=True))
    tl.store(scales_ptr + rows, scales, real)
    inverse = (254 - biased << 23).to(tl.float32, bitcast=True)
    place = rounded_ptr + rows * (WIDTH if upstream_ptr is None else 2 * WIDTH) + columns
    tl.store(place, (values * inverse).to(rounded_ptr.dtype.element_ty), mask)
    if upstream_ptr is not None:
        tl.store(place + WIDTH, (dup * inverse).to(rounded_ptr.dtype.element_ty), mask)


@triton.jit
def _spans(offsets_ptr, experts, EXPERTS: tl.constexpr):
    """The first row of each of these experts, and how many it has."""
    first = tl.load(offsets_ptr + experts - 1, (experts > 0) & (experts < EXPERTS), other=0)
    return first, tl.load(offsets_ptr + experts, experts < EXPERTS, other=0) - first


@triton.jit
def transpose_rows(
    transposed_ptr, dy_rows_ptr, scales_ptr, starts_ptr, offsets_ptrs, x_ptrs, x_tokens_ptrs, x_scales_ptrs,
    dy_tokens_ptrs, dy_scales_ptrs, MICRO_BATCHES: tl.constexpr, EXPERTS: tl.constexpr, PADDED: tl.constexpr,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr, ACCUMULATE: tl.constexpr,
):  # fmt: skip
    """The arguments of hopper_fp8_weight_grad.cu. A program takes `COLUMNS` of 128 of an expert's rows.

    Those rows come from all the micro-batches in turn. The product of a row's two scales is its weight in the sum:
    the block keeps the largest, and x takes each row's ratio to it, which is a power of two.
    """
    block, experts, leads = tl.program_id(0), tl.arange(0, PADDED), tl.program_id(1) == 0
    counts = tl.zeros((PADDED,), tl.int32)
    for batch in tl.static_range(len(offsets_ptrs)):
        counts += _spans(offsets_ptrs[batch], experts, EXPERTS)[1]
    blocks = (counts + 127) // 128
    if not ACCUMULATE:  # an idle expert's gradient is then one block of zeros
        blocks = tl.maximum(blocks, (experts < EXPERTS).to(tl.int32))
    ends = tl.cumsum(blocks)
    if leads & (block == 0):
        tl.store(starts_ptr, 0)
        tl.store(starts_ptr + 1 + experts, ends, experts < EXPERTS)
    expert = tl.sum((ends <= block).to(tl.int32))
    if expert >= EXPERTS:
        return
    # A thread loads every 16th row. As neighbours in the sum, those go through shared memory 8 bytes at a time.
    terms = tl.arange(0, 128) % 16 * 8 + tl.arange(0, 128) // 16
    place = 128 * (block - tl.sum(tl.where(experts < expert, blocks, 0))) + terms
    sources = x_ptrs[0] + tl.zeros((128,), tl.int64)
    dy_rows, weights = tl.full((128,), -1, tl.int32), tl.zeros((128,), tl.float32)
    for batch in tl.static_range(len(offsets_ptrs)):
        first, count = _spans(offsets_ptrs[batch], expert, EXPERTS)
        own, x_row, dy_row = (place >= 0) & (place < count), first + place, first + place
        if x_tokens_ptrs is not None:
            x_row = tl.load(x_tokens_ptrs[batch] + x_row, own, other=-1)
        if dy_tokens_ptrs is not None:
            dy_row = tl.load(dy_tokens_ptrs[batch] + dy_row, own, other=-1)
        own &= (x_row >= 0) & (dy_row >= 0)
        x_scales = tl.load(x_scales_ptrs[batch] + x_row, own, other=0.0)
        weights += x_scales * tl.load(dy_scales_ptrs[batch] + dy_row, own, other=0.0)
        sources = tl.where(own, x_ptrs[batch] + x_row.to(tl.int64) * WIDTH, sources)
        dy_rows = tl.where(own, dy_row * MICRO_BATCHES + batch, dy_rows)
        place -= count
    scale = tl.max(tl.maximum(_magnitudes(weights), 1 << 23)).to(tl.float32, bitcast=True)
    if leads:
        tl.store(scales_ptr + block, scale)
        # Of each 16 rows of dy, the transposing load gives lane t the rows 2t, 2t + 1, 2t + 8 and 2t + 9.
        loaded = terms // 16 * 16 + terms % 16 // 4 * 2 + terms % 2 + terms // 2 % 2 * 8
        tl.store(dy_rows_ptr + 128 * block + loaded, dy_rows)
    ratios = tl.div_rn(weights, scale).to(tl.float16)[:, None]
    for start in range(
        tl.program_id(1) * COLUMNS, tl.minimum((tl.program_id(1) + 1) * COLUMNS, WIDTH), BLOCK
    ):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(
            sources[:, None] + columns[None, :], (dy_rows >= 0)[:, None] & (columns < WIDTH)[None, :], 0.0
        )
        rescaled = (x.to(tl.float16) * ratios).to(x.dtype)
        target = (
            transposed_ptr
            + (block.to(tl.int64) * WIDTH + columns[:, None]) * 128
            + tl.arange(0, 128)[None, :]
        )
        tl.store(
            target,
            rescaled.reshape(8, 16, BLOCK).permute(2, 1, 0).reshape(BLOCK, 128),
            (columns < WIDTH)[:, None],
        )
