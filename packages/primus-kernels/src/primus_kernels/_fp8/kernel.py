"""Rounds x / 2^power to FP8, as rows, as columns or both, where `power` follows from the largest |x|.

That is known only once all of x has been read. So the first launch rounds with a guess while it finds the
largest value, and the second rounds again only if the guess was wrong. The result never depends on the guess.

`state` holds the guess and the bits of the largest |x|. Bits compare as their values do, with NaN above all.
"""

import triton
import triton.language as tl


@triton.jit
def _power_of_two(power):
    return ((127 + power) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _emit(
    values, rows_ptr, columns_ptr, factor, rows, columns, inside, num_rows, padded, WIDTH: tl.constexpr
):
    """Store one tile, and return the bits of its largest magnitude."""
    dtype: tl.constexpr = (columns_ptr if rows_ptr is None else rows_ptr).dtype.element_ty
    if rows_ptr is not None:
        tl.store(
            rows_ptr + rows[:, None] * WIDTH + columns[None, :],
            (values * factor).to(dtype),
            (rows < num_rows)[:, None] & inside[None, :],
        )
    if columns_ptr is not None:
        place = columns_ptr + columns[:, None].to(tl.int64) * padded + rows[None, :]
        # Rounded apart from the rows, by a factor that the compiler cannot see is the same. Where one conversion
        # is both packed into words and taken apart into bytes, ptxas 12.8 reads half the bytes before it.
        rounded = (values * tl.abs(factor)).to(dtype)
        tl.store(place, tl.trans(rounded), inside[:, None] & (rows < padded)[None, :])
    return tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)


@triton.jit(do_not_specialize=["num_rows", "guess_ptr"])
def fp8_cast(
    x_ptr, dy_ptr, rows_ptr, columns_ptr, state_ptr, guess_ptr, scale_ptr, x_stride, dy_stride, num_rows,
    WIDTH: tl.constexpr, ACTIVATE: tl.constexpr, TOP: tl.constexpr, STEP: tl.constexpr, SECOND: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """With `ACTIVATE`, x is [gate | up], each `WIDTH` wide, and what is rounded is its SwiGLU.

    With `dy_ptr` as well, it is the gradient for x.
    """
    across: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    OUT: tl.constexpr = WIDTH if dy_ptr is None else 2 * WIDTH
    tiles, padded = tl.cdiv(num_rows, ROWS) * across, (num_rows + 15) // 16 * 16
    power = tl.load(state_ptr)
    if SECOND:
        exponent = tl.load(state_ptr + 1) >> 23
        # Division rounds toward zero here, so the dividend is kept positive.
        right = (exponent - 126 - TOP + 257 * STEP - 1) // STEP * STEP - 256 * STEP
        right = tl.minimum(tl.maximum(right, -120), 120)
        if tl.program_id(0) == 0:
            tl.store(guess_ptr, right)
            tl.store(scale_ptr, tl.where(exponent == 255, float("nan"), _power_of_two(right)))
        tiles, power = tl.where(right == power, 0, tiles), right
    factor = _power_of_two(-power)

    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        rows = tl.cast(tile // across, tl.int64) * ROWS + tl.arange(0, ROWS)
        columns = tile % across * BLOCK + tl.arange(0, BLOCK)
        inside = columns < WIDTH
        mask = (rows < num_rows)[:, None] & inside[None, :]
        source = x_ptr + rows[:, None] * x_stride + columns[None, :]
        values = tl.load(source, mask, other=0.0).to(tl.float32)
        peak = 0
        if ACTIVATE:
            gate, up = values, tl.load(source + WIDTH, mask, other=0.0).to(tl.float32)
            s = tl.sigmoid(gate)
            if dy_ptr is None:
                values = gate * s * up
            else:
                dy = tl.load(dy_ptr + rows[:, None] * dy_stride + columns[None, :], mask, other=0.0).to(
                    tl.float32
                )
                values = dy * up * s * (1.0 + gate * (1.0 - s))
                peak = _emit(
                    dy * gate * s,
                    rows_ptr,
                    columns_ptr,
                    factor,
                    rows,
                    columns + WIDTH,
                    inside,
                    num_rows,
                    padded,
                    OUT,
                )
        peak = tl.maximum(
            peak, _emit(values, rows_ptr, columns_ptr, factor, rows, columns, inside, num_rows, padded, OUT)
        )
        if not SECOND:
            tl.atomic_max(state_ptr + 1, peak, sem="relaxed")
