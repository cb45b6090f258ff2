"""With s = silu(z), and r = 1 / sqrt(mean(u²) + eps) over each group of a token's channels:

    GATE_FIRST:   u = x · s    y = u · r · w        e = dy        dx = du · s    dz = du · x · s'
    otherwise:    u = x        y = u · r · w · s    e = dy · s    dx = du        dz = dy · u · r · w · s'

    du = r · (e · w - u · r² · mean(e · w · u))        dw = Σ e · u · r

A tile is ROWS neighbouring groups of one token. Tokens lie on two axes, whose strides come in units of ALIGN.
The backward recomputes s and r, so the forward stores nothing for it.
"""

import triton
import triton.language as tl

from primus_kernels._causal_conv1d.kernel import sigmoid


@triton.jit
def _locate_tile(
    weight, GROUPS: tl.constexpr, SIZE: tl.constexpr, SHARED: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Return the program's first token, its channels, which of them exist, and their gains."""
    blocks: tl.constexpr = (GROUPS + ROWS - 1) // ROWS
    group = tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    channel, inside = group * SIZE + column, (group < GROUPS) & (column < SIZE)
    # A shared gain loaded as one row would get a layout of its own, and the loop a conversion.
    gain = tl.load(weight + group * (0 if SHARED else SIZE) + column, inside, other=0.0)
    return tl.program_id(0) // blocks, channel, inside, gain


@triton.jit
def _offset(token, inner_size, outer_stride, inner_stride, ALIGN: tl.constexpr):
    outer, inner = (token // inner_size).to(tl.int64), (token % inner_size).to(tl.int64)
    return (outer * outer_stride + inner * inner_stride) * ALIGN


@triton.jit
def _load(pointers, inside):
    return tl.load(pointers, inside, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["inner_size", "x_outer", "x_inner", "z_outer", "z_inner"])
def gated_rms_norm_forward(
    x, z, weight, y, eps, inner_size, x_outer, x_inner, z_outer, z_inner,
    ALIGN: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr, SHARED: tl.constexpr,
    GATE_FIRST: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, channel, inside, gain = _locate_tile(weight, GROUPS, SIZE, SHARED, ROWS, BLOCK)
    u = _load(x + _offset(token, inner_size, x_outer, x_inner, ALIGN) + channel, inside)
    s = _load(z + _offset(token, inner_size, z_outer, z_inner, ALIGN) + channel, inside)
    s *= sigmoid(s)
    if GATE_FIRST:
        u *= s
    out = u * tl.rsqrt(tl.sum(u * u, 1, keep_dims=True) / SIZE + eps) * gain.to(tl.float32)
    if not GATE_FIRST:
        out *= s
    tl.store(y + token.to(tl.int64) * (GROUPS * SIZE) + channel, out, inside)


@triton.jit(
    do_not_specialize=[
        "tokens", "walkers", "inner_size", "x_outer", "x_inner", "z_outer", "z_inner",
        "dy_outer", "dy_inner", "dx_outer", "dx_inner",
    ]
)  # fmt: skip
def gated_rms_norm_backward(
    x, z, weight, dy, dx, dz, sums, eps, tokens, walkers, inner_size,
    x_outer, x_inner, z_outer, z_inner, dy_outer, dy_inner, dx_outer, dx_inner,
    ALIGN: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr, SHARED: tl.constexpr,
    GATE_FIRST: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """`walkers` programs share each tile's tokens, and each leaves its part of dw in a row of `sums`."""
    first, channel, inside, gain = _locate_tile(weight, GROUPS, SIZE, SHARED, ROWS, BLOCK)
    dw = tl.zeros((ROWS, BLOCK), tl.float32)
    for step in tl.range(0, tl.cdiv(tokens - first, walkers), num_stages=STAGES):
        token = first + step * walkers
        value = _load(x + _offset(token, inner_size, x_outer, x_inner, ALIGN) + channel, inside)
        gate = _load(z + _offset(token, inner_size, z_outer, z_inner, ALIGN) + channel, inside)
        grad = _load(dy + _offset(token, inner_size, dy_outer, dy_inner, ALIGN) + channel, inside)
        opening = sigmoid(gate)
        s = gate * opening
        slope = value * (opening + s * (1.0 - opening))
        u, e = (value * s, grad) if GATE_FIRST else (value, grad * s)
        weighted = e * gain.to(tl.float32)
        r = tl.rsqrt(tl.sum(u * u, 1, keep_dims=True) / SIZE + eps)
        du = r * (weighted - u * (r * r * tl.sum(weighted * u, 1, keep_dims=True) / SIZE))
        dvalue, dgated = (du * s, du) if GATE_FIRST else (du, grad * r * gain.to(tl.float32))
        tl.store(dx + _offset(token, inner_size, dx_outer, dx_inner, ALIGN) + channel, dvalue, inside)
        tl.store(dz + token.to(tl.int64) * (GROUPS * SIZE) + channel, dgated * slope, inside)
        dw += e * u * r
    tl.store(sums + first.to(tl.int64) * (GROUPS * SIZE) + channel, dw, inside)
