"""The scan's inputs, in one launch each way. A token's channels are [z | x | B | C | a], and

    x, B, C = silu(conv(x, B, C))        dt = softplus(a + dt_bias)        g = -exp(A_log) dt

Each chunk of tokens gets a run of programs: one for the steps, and one for every BLOCK channels of x, of B
and of C. Going backward, the programs of x also copy z's gradient into place, so nothing is concatenated.
"""

import triton
import triton.language as tl

from primus_kernels._causal_conv1d.kernel import sigmoid, stream, stream_backward
from primus_kernels._pre_gated_delta_rule.kernel import load_decay, softplus
from primus_kernels._sequences.kernel import load_tile, locate_chunk, store_tile

_TOKENS = tl.constexpr(8)  # in a tile of the parts that need no convolution


@triton.jit(do_not_specialize=["sequences", "length", "p_row", "p_step"])
def mamba2_inputs_forward(
    p, weight, bias, A_log, dt_bias, C, B, x, g, dt, cu_seqlens, sequences, length, p_row, p_step,
    ALIGN: tl.constexpr, HEADS: tl.constexpr, INNER: tl.constexpr, STATES: tl.constexpr, WIDTH: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr, HEAD_BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    state_blocks: tl.constexpr = (STATES + BLOCK - 1) // BLOCK
    blocks: tl.constexpr = 2 * state_blocks + (INNER + BLOCK - 1) // BLOCK + 1
    slot, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks - 1
    row, first, end, start = locate_chunk(cu_seqlens, sequences, length, slot, CHUNK)
    token, count = row * length + start, tl.minimum(end - start, CHUNK)
    p_step = p_step.to(tl.int64) * ALIGN
    p += row * p_row * ALIGN + start * p_step + INNER

    if block < 0:
        rate, shift = load_decay(A_log, dt_bias, HEADS, HEAD_BLOCK)
        for t in range(0, count, _TOKENS):
            a = load_tile(
                p + t * p_step + (INNER + 2 * STATES), p_step, count - t, HEADS, _TOKENS, HEAD_BLOCK
            )
            step = softplus(a.to(tl.float32) + shift)
            store_tile(dt + (token + t) * HEADS, HEADS, count - t, HEADS, step)
            store_tile(g + (token + t) * HEADS, HEADS, count - t, HEADS, rate * step)
    elif block < 2 * state_blocks:
        for part in tl.static_range(2):
            if block // state_blocks == part:
                state = (block - part * state_blocks) * BLOCK + tl.arange(0, BLOCK)
                stream(
                    p, p_step, weight, bias, (C if part else B) + token * STATES, STATES,
                    INNER + part * STATES + state, state, state < STATES, start - first, count,
                    WIDTH, False, 1, 0, STAGES,
                )  # fmt: skip
    else:
        value = (block - 2 * state_blocks) * BLOCK + tl.arange(0, BLOCK)
        stream(
            p, p_step, weight, bias, x + token * INNER, INNER, value, value, value < INNER,
            start - first, count, WIDTH, False, 1, 0, STAGES,
        )  # fmt: skip


@triton.jit(
    do_not_specialize=["sequences", "length", "p_row", "p_step", "dz_row", "dz_step", "dp_row", "dp_step"]
)
def mamba2_inputs_backward(
    p, weight, bias, A_log, dt_bias, dC, dB, dx, dg, ddt, dz, dp, sums, cu_seqlens, sequences, length,
    p_row, p_step, dz_row, dz_step, dp_row, dp_step,
    ALIGN: tl.constexpr, HEADS: tl.constexpr, INNER: tl.constexpr, STATES: tl.constexpr, WIDTH: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr, HEAD_BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A chunk's row of `sums` holds its share of the gradients of the filter, A_log and dt_bias, in order."""
    CHANNELS: tl.constexpr = INNER + 2 * STATES
    state_blocks: tl.constexpr = (STATES + BLOCK - 1) // BLOCK
    blocks: tl.constexpr = 2 * state_blocks + (INNER + BLOCK - 1) // BLOCK + 1
    slot, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks - 1
    row, first, end, start = locate_chunk(cu_seqlens, sequences, length, slot, CHUNK)
    token, count = row * length + start, tl.minimum(end - start, CHUNK)
    p_step, dz_step, dp_step = (
        p_step.to(tl.int64) * ALIGN,
        dz_step.to(tl.int64) * ALIGN,
        dp_step.to(tl.int64) * ALIGN,
    )
    p += row * p_row * ALIGN + start * p_step + INNER
    dz += row * dz_row * ALIGN + start * dz_step
    dp += row * dp_row * ALIGN + start * dp_step
    sums += slot.to(tl.int64) * ((WIDTH + 1) * CHANNELS + 2 * HEADS)

    if block < 0:
        rate, shift = load_decay(A_log, dt_bias, HEADS, HEAD_BLOCK)
        dA_log = tl.zeros((_TOKENS, HEAD_BLOCK), tl.float32)
        ddt_bias = tl.zeros((_TOKENS, HEAD_BLOCK), tl.float32)
        for t in range(0, count, _TOKENS):
            left, place = count - t, (token + t) * HEADS
            a = load_tile(p + t * p_step + CHANNELS, p_step, left, HEADS, _TOKENS, HEAD_BLOCK)
            a = a.to(tl.float32) + shift
            decayed = load_tile(dg + place, HEADS, left, HEADS, _TOKENS, HEAD_BLOCK) * rate
            da = (decayed + load_tile(ddt + place, HEADS, left, HEADS, _TOKENS, HEAD_BLOCK)) * sigmoid(a)
            store_tile(dp + t * dp_step + (INNER + CHANNELS), dp_step, left, HEADS, da)
            dA_log, ddt_bias = dA_log + decayed * softplus(a), ddt_bias + da
        decay_sums = sums + (WIDTH + 1) * CHANNELS
        store_tile(decay_sums, 0, 1, HEADS, tl.sum(dA_log, 0, keep_dims=True))
        store_tile(decay_sums + HEADS, 0, 1, HEADS, tl.sum(ddt_bias, 0, keep_dims=True))
    elif block < 2 * state_blocks:
        for part in tl.static_range(2):
            if block // state_blocks == part:
                state = (block - part * state_blocks) * BLOCK + tl.arange(0, BLOCK)
                stream_backward(
                    p, p_step, weight, bias, (dC if part else dB) + token * STATES, STATES, dp + INNER,
                    dp_step, sums, INNER + part * STATES + state, state, state < STATES, start - first,
                    count, end - start, CHANNELS, WIDTH, False, 1, 0, STAGES,
                )  # fmt: skip
    else:
        corner = (block - 2 * state_blocks) * BLOCK
        value = corner + tl.arange(0, BLOCK)
        stream_backward(
            p, p_step, weight, bias, dx + token * INNER, INNER, dp + INNER, dp_step, sums, value, value,
            value < INNER, start - first, count, end - start, CHANNELS, WIDTH, False, 1, 0, STAGES,
        )  # fmt: skip
        for t in range(0, count, _TOKENS):
            tile = load_tile(dz + t * dz_step + corner, dz_step, count - t, INNER - corner, _TOKENS, BLOCK)
            store_tile(dp + t * dp_step + corner, dp_step, count - t, INNER - corner, tile)
