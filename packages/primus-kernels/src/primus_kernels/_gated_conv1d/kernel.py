"""With a token's projection [B | C | x] and u = B · x:

    y[t] = C[t] · Σ w[j] · u[t - j]        du[t] = Σ w[j] · (dy · C)[t + j]        dw[j] = Σ (dy · C)[t] · u[t - j]

Here j counts back from the current token. A program reads its tile once for each tap, from the cache after the first.
"""

import triton
import triton.language as tl

from primus_kernels._sequences.kernel import locate_chunk


@triton.jit
def _tile(
    cu_seqlens, sequences, length, batch, CHANNELS: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr
):
    """Its tokens with their sequence's bounds, their rows among [length, batch], and its channels."""
    row, first, end, start = locate_chunk(cu_seqlens, sequences, length, tl.program_id(0), TOKENS)
    token = (start + tl.arange(0, TOKENS))[:, None]
    channel = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    return token, first, end, token.to(tl.int64) * batch + row, channel, (token < end) & (channel < CHANNELS)


@triton.jit
def _load(pointer, mask):
    return tl.load(pointer, mask, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["sequences", "length", "batch"])
def gated_conv1d_forward(
    projected, weight, y, cu_seqlens, sequences, length, batch,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, first, _, rows, channel, real = _tile(
        cu_seqlens, sequences, length, batch, CHANNELS, TOKENS, BLOCK
    )
    total = tl.zeros((TOKENS, BLOCK), tl.float32)
    for back in tl.static_range(WIDTH):
        source, seen = (
            projected + (rows - back * batch) * (3 * CHANNELS) + channel,
            real & (token - back >= first),
        )
        tap = _load(weight + channel * WIDTH + (WIDTH - 1 - back), channel < CHANNELS)
        total += tap * _load(source, seen) * _load(source + 2 * CHANNELS, seen)
    after = _load(projected + rows * (3 * CHANNELS) + CHANNELS + channel, real)
    tl.store(y + rows * CHANNELS + channel, after * total, real)


@triton.jit(do_not_specialize=["sequences", "length", "batch"])
def gated_conv1d_backward(
    projected, weight, dy, dprojected, dweights, cu_seqlens, sequences, length, batch,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`dweights` is [tiles of tokens, WIDTH, CHANNELS], for the caller to sum."""
    token, first, end, rows, channel, real = _tile(
        cu_seqlens, sequences, length, batch, CHANNELS, TOKENS, BLOCK
    )
    own = rows * (3 * CHANNELS) + channel
    upstream = _load(dy + rows * CHANNELS + channel, real)
    dtotal = upstream * _load(projected + own + CHANNELS, real)
    total, du = tl.zeros((TOKENS, BLOCK), tl.float32), tl.zeros((TOKENS, BLOCK), tl.float32)
    dweights += tl.program_id(0).to(tl.int64) * (WIDTH * CHANNELS) + channel
    for back in tl.static_range(WIDTH):
        tap = _load(weight + channel * WIDTH + (WIDTH - 1 - back), channel < CHANNELS)
        source, seen = (
            projected + (rows - back * batch) * (3 * CHANNELS) + channel,
            real & (token - back >= first),
        )
        u = _load(source, seen) * _load(source + 2 * CHANNELS, seen)
        total += tap * u
        tl.store(
            dweights + (WIDTH - 1 - back) * CHANNELS,
            tl.sum(dtotal * u, 0, keep_dims=True),
            channel < CHANNELS,
        )
        later, sees = rows + back * batch, real & (token + back < end)
        after = _load(projected + later * (3 * CHANNELS) + CHANNELS + channel, sees)
        du += tap * after * _load(dy + later * CHANNELS + channel, sees)
    tl.store(dprojected + own, du * _load(projected + own + 2 * CHANNELS, real), real)
    tl.store(dprojected + own + CHANNELS, upstream * total, real)
    tl.store(dprojected + own + 2 * CHANNELS, du * _load(projected + own, real), real)
