"""The loss with no pass over the logits. For a row z = W h with target t, and any shift c:

    E = exp(z - c)        S = Σ E        loss = log S + c - z[t]        dz = (E - S onehot(t)) / S

The matmul writes E in place of z. Only one entry of it then changes, and the division by S moves to
the narrow side of the two gradient matmuls. The shift is z[t], which is cheap to find beforehand. Where a logit
lies so far above that E could overflow, the shift is raised and a second launch repeats the matmul.

A z-loss multiplies the softmax in dz by g = 1 + 2 · Z_LOSS · (log S + c), so dz = (E - S/g onehot(t)) · g/S.

Shifts and `picked`, which is z[t], are in base 2.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_HEADROOM = tl.constexpr(64.0)  # of bf16's 127 powers of two, the rest are for sums and small weights
_ABOVE_ALL = tl.constexpr(1.0e30)
_LEAST_GROWTH = tl.constexpr(1.0e-6)  # it is divided by


@triton.jit
def pick_logits(
    hidden_ptr, weight_ptr, target_ptr, picked_ptr, hidden_stride, weight_stride,
    WIDTH: tl.constexpr, VALID: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A row with no target gets a shift that makes all its exponentials zero."""
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(target_ptr + row).to(tl.int64)
    held = (target >= 0) & (target < VALID)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        mask = held & (columns < WIDTH)
        h = tl.load(hidden_ptr + row * hidden_stride + columns, mask, other=0.0).to(tl.float32)
        total += h * tl.load(weight_ptr + target * weight_stride + columns, mask, other=0.0).to(tl.float32)
    tl.store(picked_ptr + row, tl.where(held, tl.sum(total) * _LOG2_E, _ABOVE_ALL))


@triton.jit
def _store_part(out, z, shift, target, row, column, VALID: tl.constexpr, PADDED: tl.constexpr):
    """Store E but for the target's entry. Return its sum and the largest exponent."""
    columns = tl.arange(0, z.shape[1])[None, :]
    wanted = columns != (target - column)[:, None]
    if PADDED:
        wanted &= columns < VALID - column
    powers = tl.where(wanted, z * _LOG2_E - shift[:, None], float("-inf"))
    values = tl.exp2(powers)
    if out is not None:
        out.store([row, column], values.to(out.dtype))
    return tl.sum(values, 1), tl.max(powers, 1)


@triton.jit(
    do_not_specialize=["tokens"], do_not_specialize_on_alignment=["target_ptr", "picked_ptr", "shift_ptr"]
)
def exponentiate_logits(
    hidden, weight, out, target_ptr, picked_ptr, shift_ptr, raised_ptr, sums_ptr, tokens,
    WIDTH: tl.constexpr, VOCAB: tl.constexpr, VALID: tl.constexpr, SECOND: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """`hidden`, `weight` and `out` are descriptors. `sums` has an entry for each row and tile of the vocabulary."""
    ROWS: tl.constexpr = hidden.block_shape[0]
    TILE: tl.constexpr = weight.block_shape[0]
    ACROSS: tl.constexpr = (VOCAB + TILE - 1) // TILE
    PADDED: tl.constexpr = ACROSS * TILE > VALID
    down = tl.cdiv(tokens, ROWS)
    tiles = down * ACROSS
    if SECOND:
        tiles *= tl.load(raised_ptr)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        # `GROUP` tiles of rows stay in the cache while the vocabulary goes by.
        first, inside = tile // (GROUP * ACROSS) * GROUP, tile % (GROUP * ACROSS)
        size = tl.minimum(down - first, GROUP)
        row, across = (first + inside % size) * ROWS, inside // size
        z = tl.zeros((ROWS, TILE), tl.float32)
        for start in range(0, WIDTH, hidden.block_shape[1]):
            z = tl.dot(hidden.load([row, start]), weight.load([across * TILE, start]).T, z)
        rows = row + tl.arange(0, ROWS)
        shift = tl.load((shift_ptr if SECOND else picked_ptr) + rows, rows < tokens, other=_ABOVE_ALL)
        target = tl.load(target_ptr + rows, rows < tokens, other=-1).to(tl.int32)
        left, right = tl.split(z.reshape(ROWS, 2, TILE // 2).permute(0, 2, 1))
        total, top = _store_part(out, left, shift, target, row, across * TILE, VALID, PADDED)
        more, other = _store_part(out, right, shift, target, row, across * TILE + TILE // 2, VALID, PADDED)
        tl.store(sums_ptr + rows * ACROSS + across, total + more, rows < tokens)
        if not SECOND:
            # A maximum is the same in any order, so the bits repeat.
            top = tl.maximum(top, other)
            tl.atomic_max(shift_ptr + rows, shift + top, (top > _HEADROOM) & (rows < tokens), sem="relaxed")
            tl.store(raised_ptr + 0 * rows, 1, top > _HEADROOM)


@triton.jit(
    do_not_specialize_on_alignment=["target_ptr", "weight_ptr", "picked_ptr", "shift_ptr", "loss_ptr"]
)
def finish_rows(
    out_ptr, hidden_ptr, scaled_ptr, factor_ptr, target_ptr, weight_ptr, picked_ptr, shift_ptr, sums_ptr, loss_ptr,
    out_stride, hidden_stride, WIDTH: tl.constexpr, VALID: tl.constexpr, ACROSS: tl.constexpr, BLOCK: tl.constexpr,
    Z_LOSS: tl.constexpr,
):  # fmt: skip
    """Store the loss, the target's entry of E, the factor `weight / S`, and the hidden state times that."""
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(target_ptr + row)
    held = (target >= 0) & (target < VALID)
    parts = tl.zeros([BLOCK], tl.float32)
    for start in range(0, ACROSS, BLOCK):
        tiles = start + tl.arange(0, BLOCK)
        parts += tl.load(sums_ptr + row * ACROSS + tiles, tiles < ACROSS, other=0.0)
    others, below = tl.sum(parts), tl.load(shift_ptr + row) - tl.load(picked_ptr + row)
    total = others + tl.exp2(-below)
    tl.store(loss_ptr + row, (tl.log2(total) + below) / _LOG2_E)
    factor = tl.load(weight_ptr + row) / total
    if Z_LOSS != 0:
        more = tl.where(held, 2 * Z_LOSS / _LOG2_E * (tl.log2(total) + tl.load(shift_ptr + row)), 0.0)
        growth = tl.where(tl.abs(1 + more) < _LEAST_GROWTH, _LEAST_GROWTH, 1 + more)
        factor *= growth
        others -= total * more / growth
    tl.store(factor_ptr + row, factor)
    if out_ptr is not None:
        tl.store(out_ptr + row * out_stride + target, -others, held)
    if scaled_ptr is not None:
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            h = tl.load(hidden_ptr + row * hidden_stride + columns, columns < WIDTH).to(tl.float32)
            tl.store(scaled_ptr + row * WIDTH + columns, h * factor, columns < WIDTH)
