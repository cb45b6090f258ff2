"""One launch in each direction. A token's channels are [q | k | v | z | b | a], and

    q, k = repeat(l2norm(silu(conv(q, k))))    v = silu(conv(v))
    beta = sigmoid(b)                          g = -exp(A_log) softplus(a + dt_bias)

Each chunk of tokens gets a run of programs: one for every KEY_ROWS heads of q and of k, one for every BLOCK
channels of v, and one for the gates. Going backward, the programs of v also copy z's gradient into place.
"""

import triton
import triton.language as tl

from primus_kernels._causal_conv1d.kernel import sigmoid, stream, stream_backward
from primus_kernels._sequences.kernel import load_tile, locate_chunk, store_tile

_TOKENS = tl.constexpr(8)  # in a tile of the parts that need no convolution


@triton.jit
def softplus(x):
    small = tl.exp(-tl.abs(x))
    rounded = (1.0 + small) - 1.0
    # log1p: dividing by what the addition kept undoes its rounding, which would swamp the smallest steps.
    log1p = tl.where(rounded == 0.0, small, tl.log(1.0 + small) * small / tl.maximum(rounded, 1e-30))
    return tl.maximum(x, 0.0) + log1p


@triton.jit
def _key_block(
    block,
    KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, REPEAT: tl.constexpr,
    KEY_ROWS: tl.constexpr, KEY_BLOCK: tl.constexpr,
):  # fmt: skip
    """Return the channels of a block of heads in the input and in the repeated output, and which exist."""
    head, dim = block * KEY_ROWS + tl.arange(0, KEY_ROWS)[:, None], tl.arange(0, KEY_BLOCK)[None, :]
    return head * KEY_DIM + dim, head * (REPEAT * KEY_DIM) + dim, (head < KEY_HEADS) & (dim < KEY_DIM)


@triton.jit
def load_decay(A_log, dt_bias, HEADS: tl.constexpr, HEAD_BLOCK: tl.constexpr):
    rate = -tl.exp(load_tile(A_log, 0, 1, HEADS, 1, HEAD_BLOCK).to(tl.float32))
    return rate, load_tile(dt_bias, 0, 1, HEADS, 1, HEAD_BLOCK).to(tl.float32)


@triton.jit(do_not_specialize=["sequences", "length", "x_row", "x_step"])
def pre_gated_delta_rule_forward(
    x, weight, bias, A_log, dt_bias, q, k, v, beta, g, cu_seqlens, sequences, length, x_row, x_step,
    ALIGN: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, HEADS: tl.constexpr,
    VALUES: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr, HEAD_BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    REPEAT: tl.constexpr = HEADS // KEY_HEADS
    KEY_ROWS: tl.constexpr = BLOCK // KEY_BLOCK
    key_blocks: tl.constexpr = (KEY_HEADS + KEY_ROWS - 1) // KEY_ROWS
    blocks: tl.constexpr = 2 * key_blocks + (VALUES + BLOCK - 1) // BLOCK + 1
    slot, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks - 1
    row, first, end, start = locate_chunk(cu_seqlens, sequences, length, slot, CHUNK)
    token, count = row * length + start, tl.minimum(end - start, CHUNK)
    x_step = x_step.to(tl.int64) * ALIGN
    x += row * x_row * ALIGN + start * x_step

    if block < 0:
        rate, shift = load_decay(A_log, dt_bias, HEADS, HEAD_BLOCK)
        for t in range(0, count, _TOKENS):
            gates = x + t * x_step + 2 * (KEYS + VALUES)
            b = load_tile(gates, x_step, count - t, HEADS, _TOKENS, HEAD_BLOCK).to(tl.float32)
            a = load_tile(gates + HEADS, x_step, count - t, HEADS, _TOKENS, HEAD_BLOCK).to(tl.float32)
            store_tile(beta + (token + t) * HEADS, HEADS, count - t, HEADS, sigmoid(b))
            store_tile(g + (token + t) * HEADS, HEADS, count - t, HEADS, rate * softplus(a + shift))
    elif block < 2 * key_blocks:
        for part in tl.static_range(2):
            if block // key_blocks == part:
                channel, repeated, inside = _key_block(
                    block - part * key_blocks, KEY_HEADS, KEY_DIM, REPEAT, KEY_ROWS, KEY_BLOCK
                )
                stream(
                    x, x_step, weight, bias, (k if part else q) + token * (REPEAT * KEYS), REPEAT * KEYS,
                    part * KEYS + channel, repeated, inside, start - first, count,
                    WIDTH, True, REPEAT, KEY_DIM, STAGES,
                )  # fmt: skip
    else:
        value = (block - 2 * key_blocks) * BLOCK + tl.arange(0, BLOCK)
        stream(
            x, x_step, weight, bias, v + token * VALUES, VALUES, 2 * KEYS + value, value, value < VALUES,
            start - first, count, WIDTH, False, 1, 0, STAGES,
        )  # fmt: skip


@triton.jit(
    do_not_specialize=["sequences", "length", "x_row", "x_step", "dz_row", "dz_step", "dx_row", "dx_step"]
)
def pre_gated_delta_rule_backward(
    x, weight, bias, A_log, dt_bias, dq, dk, dv, dz, dbeta, dg, dx, sums, cu_seqlens, sequences, length,
    x_row, x_step, dz_row, dz_step, dx_row, dx_step,
    ALIGN: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, HEADS: tl.constexpr,
    VALUES: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr, HEAD_BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A chunk's row of `sums` holds its share of the gradients of the filter, A_log and dt_bias, in order."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + VALUES
    REPEAT: tl.constexpr = HEADS // KEY_HEADS
    KEY_ROWS: tl.constexpr = BLOCK // KEY_BLOCK
    key_blocks: tl.constexpr = (KEY_HEADS + KEY_ROWS - 1) // KEY_ROWS
    blocks: tl.constexpr = 2 * key_blocks + (VALUES + BLOCK - 1) // BLOCK + 1
    slot, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks - 1
    row, first, end, start = locate_chunk(cu_seqlens, sequences, length, slot, CHUNK)
    token, count = row * length + start, tl.minimum(end - start, CHUNK)
    x_step, dz_step, dx_step = (
        x_step.to(tl.int64) * ALIGN,
        dz_step.to(tl.int64) * ALIGN,
        dx_step.to(tl.int64) * ALIGN,
    )
    x += row * x_row * ALIGN + start * x_step
    dz += row * dz_row * ALIGN + start * dz_step
    dx += row * dx_row * ALIGN + start * dx_step
    sums += slot.to(tl.int64) * ((WIDTH + 1) * CHANNELS + 2 * HEADS)

    if block < 0:
        rate, shift = load_decay(A_log, dt_bias, HEADS, HEAD_BLOCK)
        dA_log, ddt_bias = (
            tl.zeros((_TOKENS, HEAD_BLOCK), tl.float32),
            tl.zeros((_TOKENS, HEAD_BLOCK), tl.float32),
        )
        for t in range(0, count, _TOKENS):
            gates, dgates = x + t * x_step + (CHANNELS + VALUES), dx + t * dx_step + (CHANNELS + VALUES)
            b = load_tile(gates, x_step, count - t, HEADS, _TOKENS, HEAD_BLOCK).to(tl.float32)
            a = load_tile(gates + HEADS, x_step, count - t, HEADS, _TOKENS, HEAD_BLOCK).to(tl.float32) + shift
            db = load_tile(dbeta + (token + t) * HEADS, HEADS, count - t, HEADS, _TOKENS, HEAD_BLOCK)
            dstep = load_tile(dg + (token + t) * HEADS, HEADS, count - t, HEADS, _TOKENS, HEAD_BLOCK) * rate
            da = dstep * sigmoid(a)
            store_tile(dgates, dx_step, count - t, HEADS, db * sigmoid(b) * sigmoid(-b))
            store_tile(dgates + HEADS, dx_step, count - t, HEADS, da)
            dA_log, ddt_bias = dA_log + dstep * softplus(a), ddt_bias + da
        decay_sums = sums + (WIDTH + 1) * CHANNELS
        store_tile(decay_sums, 0, 1, HEADS, tl.sum(dA_log, 0, keep_dims=True))
        store_tile(decay_sums + HEADS, 0, 1, HEADS, tl.sum(ddt_bias, 0, keep_dims=True))
    elif block < 2 * key_blocks:
        for part in tl.static_range(2):
            if block // key_blocks == part:
                channel, repeated, inside = _key_block(
                    block - part * key_blocks, KEY_HEADS, KEY_DIM, REPEAT, KEY_ROWS, KEY_BLOCK
                )
                stream_backward(
                    x, x_step, weight, bias, (dk if part else dq) + token * (REPEAT * KEYS), REPEAT * KEYS,
                    dx, dx_step, sums, part * KEYS + channel, repeated, inside, start - first, count,
                    end - start, CHANNELS, WIDTH, True, REPEAT, KEY_DIM, STAGES,
                )  # fmt: skip
    else:
        corner = (block - 2 * key_blocks) * BLOCK
        value = corner + tl.arange(0, BLOCK)
        stream_backward(
            x, x_step, weight, bias, dv + token * VALUES, VALUES, dx, dx_step, sums, 2 * KEYS + value, value,
            value < VALUES, start - first, count, end - start, CHANNELS, WIDTH, False, 1, 0, STAGES,
        )  # fmt: skip
        for t in range(0, count, _TOKENS):
            tile = load_tile(dz + t * dz_step + corner, dz_step, count - t, VALUES - corner, _TOKENS, BLOCK)
            store_tile(dx + t * dx_step + CHANNELS + corner, dx_step, count - t, VALUES - corner, tile)
