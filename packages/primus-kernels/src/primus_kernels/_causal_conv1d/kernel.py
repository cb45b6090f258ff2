"""y[t] = silu(bias + w0 x[t-3] + w1 x[t-2] + w2 x[t-1] + w3 x[t]) for each channel.

A program walks along a chunk of tokens with the window in registers, so each input is read and converted
once. The backward pass recomputes y instead of loading it. Narrower filters have leading taps of zero.

`stream` and `stream_backward` also serve the pre-gated-delta-rule, which gives them a [heads, dim] block of
channels, has each head normalized, and wants REPEAT copies of it, DIM apart.
"""

import triton
import triton.language as tl

from primus_kernels._sequences.kernel import LOG2_E, locate_chunk

TAPS = tl.constexpr(4)
_NORM_EPSILON = tl.constexpr(1e-6)


@triton.jit
def sigmoid(x):
    root = tl.rsqrt(1.0 + tl.exp2(x * -LOG2_E))  # two instructions in all, where a division takes five
    return root * root


@triton.jit
def _load(pointers, mask):
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def _load_filter(weight, bias, channel, inside, WIDTH: tl.constexpr):
    last = weight + channel * WIDTH + (WIDTH - 1)
    w0 = _load(last - 3, inside & (WIDTH > 3))
    w1 = _load(last - 2, inside & (WIDTH > 2))
    w2 = _load(last - 1, inside & (WIDTH > 1))
    offset = tl.zeros(channel.shape, tl.float32) if bias is None else _load(bias + channel, inside)
    return w0, w1, w2, _load(last, inside), offset


@triton.jit
def _load_history(x, x_step, channel, inside, behind):
    x0 = _load(x - 3 * x_step + channel, inside & (behind > 2))
    x1 = _load(x - 2 * x_step + channel, inside & (behind > 1))
    return x0, x1, _load(x - x_step + channel, inside & (behind > 0))


@triton.jit
def stream(
    x, x_step, weight, bias, y, y_step, channel, y_channel, inside, behind, count,
    WIDTH: tl.constexpr, NORMALIZE: tl.constexpr, REPEAT: tl.constexpr, DIM: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """Convolve `count` tokens from `x` on, which have `behind` tokens of their sequence before them."""
    w0, w1, w2, w3, offset = _load_filter(weight, bias, channel, inside, WIDTH)
    x0, x1, x2 = _load_history(x, x_step, channel, inside, behind)
    # Carrying the partial sums of the next three outputs, not the last three inputs, moves no registers.
    due0 = offset + w0 * x0 + w1 * x1 + w2 * x2
    due1 = offset + w0 * x1 + w1 * x2
    due2 = offset + w0 * x2
    for t in tl.range(0, count, num_stages=STAGES):
        x3 = _load(x + t * x_step + channel, inside)
        total = due0 + w3 * x3
        due0, due1, due2 = due1 + w2 * x3, due2 + w1 * x3, offset + w0 * x3
        out = total * sigmoid(total)
        if NORMALIZE:
            out *= tl.rsqrt(tl.sum(out * out, 1, keep_dims=True) + _NORM_EPSILON)
        for copy in tl.static_range(REPEAT):
            tl.store(y + t * y_step + copy * DIM + y_channel, out.to(y.dtype.element_ty), inside)


@triton.jit
def stream_backward(
    x, x_step, weight, bias, dy, dy_step, dx, dx_step, sums, channel, y_channel, inside, behind, count, ahead,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, NORMALIZE: tl.constexpr, REPEAT: tl.constexpr,
    DIM: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Write dx for `count` of the `ahead` tokens left in the sequence.

    `sums` [WIDTH + 1, CHANNELS] gets their share of the gradients of the taps, then of the bias.
    """
    w0, w1, w2, w3, offset = _load_filter(weight, bias, channel, inside, WIDTH)
    x0, x1, x2 = _load_history(x, x_step, channel, inside, behind)
    zero = tl.zeros(channel.shape, tl.float32)
    due0, due1, due2 = zero, zero, zero
    dw0, dw1, dw2, dw3, dbias = zero, zero, zero, zero, zero
    # A token's gradient is complete three tokens later, so the walk runs that far into the next chunk.
    for t in tl.range(0, count + 3, num_stages=STAGES):
        live = inside & (t < ahead)
        x3 = _load(x + t * x_step + channel, live)
        grad = _load(dy + t * dy_step + y_channel, live)
        for copy in tl.static_range(1, REPEAT):
            grad += _load(dy + t * dy_step + copy * DIM + y_channel, live)
        total = offset + w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
        gate = sigmoid(total)
        out = total * gate
        if NORMALIZE:
            inverse = tl.rsqrt(tl.sum(out * out, 1, keep_dims=True) + _NORM_EPSILON)
            along = tl.sum(out * grad, 1, keep_dims=True) * inverse * inverse
            grad = (grad - out * along) * inverse
        grad *= gate + out * (1.0 - gate)
        finished = (due0 + w0 * grad).to(dx.dtype.element_ty)
        tl.store(dx + (t - 3) * dx_step + channel, finished, inside & (t >= 3))
        due0, due1, due2 = due1 + w1 * grad, due2 + w2 * grad, w3 * grad
        own = tl.where(t < count, grad, 0.0)
        dw0, dw1, dw2, dw3, dbias = (
            dw0 + own * x0,
            dw1 + own * x1,
            dw2 + own * x2,
            dw3 + own * x3,
            dbias + own,
        )
        # Triton will not prefetch in a loop that hands a value on untouched.
        x0, x1, x2 = x1 + 0.0, x2 + 0.0, x3
    shares = (dw0, dw1, dw2, dw3, dbias)
    for tap in tl.static_range(WIDTH + 1):
        tl.store(sums + tap * CHANNELS + channel, shares[TAPS - WIDTH + tap], inside)


@triton.jit(do_not_specialize=["sequences", "length", "x_row", "x_step"])
def causal_conv1d_forward(
    x, weight, bias, y, cu_seqlens, sequences, length, x_row, x_step,
    ALIGN: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (CHANNELS + BLOCK - 1) // BLOCK
    slot, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    row, first, end, start = locate_chunk(cu_seqlens, sequences, length, slot, CHUNK)
    channel = block * BLOCK + tl.arange(0, BLOCK)
    x_step = x_step.to(tl.int64) * ALIGN
    x += row * x_row * ALIGN + start * x_step
    y += (row * length + start) * CHANNELS
    stream(
        x, x_step, weight, bias, y, CHANNELS, channel, channel, channel < CHANNELS,
        start - first, tl.minimum(end - start, CHUNK), WIDTH, False, 1, 0, STAGES,
    )  # fmt: skip


@triton.jit(
    do_not_specialize=["sequences", "length", "x_row", "x_step", "dy_row", "dy_step", "dx_row", "dx_step"]
)
def causal_conv1d_backward(
    x, weight, bias, dy, dx, sums, cu_seqlens, sequences, length,
    x_row, x_step, dy_row, dy_step, dx_row, dx_step,
    ALIGN: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (CHANNELS + BLOCK - 1) // BLOCK
    slot, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    row, first, end, start = locate_chunk(cu_seqlens, sequences, length, slot, CHUNK)
    channel = block * BLOCK + tl.arange(0, BLOCK)
    x_step, dy_step, dx_step = (
        x_step.to(tl.int64) * ALIGN,
        dy_step.to(tl.int64) * ALIGN,
        dx_step.to(tl.int64) * ALIGN,
    )
    x += row * x_row * ALIGN + start * x_step
    dy += row * dy_row * ALIGN + start * dy_step
    dx += row * dx_row * ALIGN + start * dx_step
    sums += slot.to(tl.int64) * ((WIDTH + 1) * CHANNELS)
    stream_backward(
        x, x_step, weight, bias, dy, dy_step, dx, dx_step, sums, channel, channel, channel < CHANNELS,
        start - first, tl.minimum(end - start, CHUNK), end - start, CHANNELS, WIDTH, False, 1, 0, STAGES,
    )  # fmt: skip
