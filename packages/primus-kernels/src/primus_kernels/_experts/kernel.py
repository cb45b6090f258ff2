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


@triton.jit(do_not_specialize=["num_rows"])
def add_expert_grads(
    total_ptr, dy_ptr, x_ptr, offsets_ptr, num_rows,
    OUT: tl.constexpr, IN: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """total[e] += dy' x over the rows of expert e. A program holds one tile of it in fp32."""
    down: tl.constexpr = (OUT + TILE - 1) // TILE
    across: tl.constexpr = (IN + TILE - 1) // TILE
    expert, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    first = tl.maximum(tl.load(offsets_ptr + expert - 1, expert > 0, other=0), 0)
    end = tl.minimum(tl.load(offsets_ptr + expert), num_rows)
    if first >= end:
        return
    outputs = tile // across * TILE + tl.arange(0, TILE)
    inputs = tile % across * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(first, end, ROWS):
        rows = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        dy = tl.load(
            dy_ptr + rows * OUT + outputs[None, :], (rows < end) & (outputs < OUT)[None, :], other=0.0
        )
        x = tl.load(x_ptr + rows * IN + inputs[None, :], (rows < end) & (inputs < IN)[None, :], other=0.0)
        total = tl.dot(tl.trans(dy), x, total, input_precision="ieee")
    place = total_ptr + expert.to(tl.int64) * (OUT * IN) + outputs[:, None] * IN + inputs[None, :]
    mask = (outputs < OUT)[:, None] & (inputs < IN)[None, :]
    # Each element has one writer. An atomic adds in the cache, and needs no registers for the old values.
    tl.atomic_add(place, total, mask, sem="relaxed")


@triton.jit(do_not_specialize=["num_slots"])
def describe_rows(
    rows_ptr, probs_ptr, tokens_ptr, factors_ptr, num_slots, TOP_K: tl.constexpr, BLOCK: tl.constexpr
):
    """Give each slot's row its token and its router's weight."""
    slots = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    rows = tl.load(rows_ptr + slots, slots < num_slots, other=-1)
    tl.store(tokens_ptr + rows, slots // TOP_K, rows >= 0)
    tl.store(factors_ptr + rows, tl.load(probs_ptr + slots, rows >= 0).to(tl.float32), rows >= 0)


@triton.jit
def _keep(place, values, mask, peak):
    """Store the values, and raise each column's peak to the bits of their magnitudes, in which NaN is highest."""
    values = values.to(place.dtype.element_ty)
    tl.store(place, values, mask)
    return tl.maximum(peak, values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF)


@triton.jit(do_not_specialize=["num_rows"])
def round_rows(
    x_ptr, factors_ptr, upstream_ptr, result_ptr, dfactors_ptr, rounded_ptr, scales_ptr, num_rows,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Round each row to FP8, over the least power of two that brings it below 256.

    With `factors_ptr`, x is [gate | up], each WIDTH wide, and the row is factor * SwiGLU, which is also stored in
    `result`. With `upstream_ptr` as well, it is the gradient of that for x.
    """
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    OUT: tl.constexpr = WIDTH if upstream_ptr is None else 2 * WIDTH
    real, peak = rows < num_rows, tl.zeros((ROWS, BLOCK), tl.int32)
    dfactors = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        mask = real & (columns < WIDTH)
        if factors_ptr is None:
            x = tl.load(x_ptr + rows * WIDTH + columns, mask, other=0.0).to(tl.float32)
            peak = tl.maximum(peak, x.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
        else:
            factors, place = tl.load(factors_ptr + rows, real, other=0.0), result_ptr + rows * OUT + columns
            gate = tl.load(x_ptr + rows * (2 * WIDTH) + columns, mask, other=0.0).to(tl.float32)
            up = tl.load(x_ptr + rows * (2 * WIDTH) + WIDTH + columns, mask, other=0.0).to(tl.float32)
            s = tl.sigmoid(gate)
            if upstream_ptr is None:
                peak = _keep(place, factors * gate * s * up, mask, peak)
            else:
                scaled = s * tl.load(upstream_ptr + rows * WIDTH + columns, mask, other=0.0).to(tl.float32)
                dfactors += scaled * gate * up
                peak = _keep(place, factors * scaled * up * (1.0 + gate * (1.0 - s)), mask, peak)
                peak = _keep(place + WIDTH, factors * scaled * gate, mask, peak)
    if upstream_ptr is not None:
        tl.store(dfactors_ptr + rows, tl.sum(dfactors, 1, keep_dims=True), real)
    exponent = tl.max(peak, 1, keep_dims=True) >> 23
    biased = tl.maximum(exponent - 7, 1)
    tl.store(
        scales_ptr + rows,
        tl.where(exponent == 255, float("nan"), (biased << 23).to(tl.float32, bitcast=True)),
        real,
    )
    inverse = (254 - biased << 23).to(tl.float32, bitcast=True)
    tl.debug_barrier()
    for start in range(0, OUT, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        mask = real & (columns < OUT)
        values = tl.load(
            (x_ptr if factors_ptr is None else result_ptr) + rows * OUT + columns, mask, other=0.0
        )
        rounded = (values.to(tl.float32) * inverse).to(rounded_ptr.dtype.element_ty)
        tl.store(rounded_ptr + rows * OUT + columns, rounded, mask)
