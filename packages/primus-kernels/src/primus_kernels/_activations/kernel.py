"""GELU's tanh approximation is x · s, with s = sigmoid(x · (a + b · x²)). Its slope is

s · (1 + x · (1 - s) · (a + 3 · b · x²))
"""

import triton
import triton.language as tl

from primus_kernels._swiglu.kernel import _tile

_A = tl.constexpr(1.5957691216057308)  # 2 · sqrt(2 / π)
_B = tl.constexpr(1.5957691216057308 * 0.044715)


@triton.jit(do_not_specialize=["num_rows"])
def geglu_forward(
    x_ptr, y_ptr, x_stride, num_rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    rows, columns, mask = _tile(num_rows, WIDTH, ROWS, BLOCK)
    source = x_ptr + rows * x_stride + columns
    gate = tl.load(source, mask=mask).to(tl.float32)
    up = tl.load(source + WIDTH, mask=mask).to(tl.float32)
    tl.store(
        y_ptr + rows * WIDTH + columns, gate * tl.sigmoid(gate * (_A + _B * gate * gate)) * up, mask=mask
    )


@triton.jit(do_not_specialize=["num_rows"])
def geglu_backward(
    dy_ptr, x_ptr, dx_ptr, dy_stride, x_stride, num_rows,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, columns, mask = _tile(num_rows, WIDTH, ROWS, BLOCK)
    source = x_ptr + rows * x_stride + columns
    gate = tl.load(source, mask=mask).to(tl.float32)
    up = tl.load(source + WIDTH, mask=mask).to(tl.float32)
    dy = tl.load(dy_ptr + rows * dy_stride + columns, mask=mask).to(tl.float32)
    cubic = _B * gate * gate
    s = tl.sigmoid(gate * (_A + cubic))
    destination = dx_ptr + rows * (2 * WIDTH) + columns
    tl.store(destination, dy * up * s * (1.0 + gate * (1.0 - s) * (_A + 3.0 * cubic)), mask=mask)
    tl.store(destination + WIDTH, dy * gate * s, mask=mask)


@triton.jit(do_not_specialize=["num_rows"])
def squared_relu(
    dy_ptr, x_ptr, out_ptr, dy_stride, x_stride, num_rows,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The value, or given `dy_ptr` the gradient."""
    rows, columns, mask = _tile(num_rows, WIDTH, ROWS, BLOCK)
    x = tl.load(x_ptr + rows * x_stride + columns, mask=mask).to(tl.float32)
    positive = tl.where(x < 0, 0.0, x)  # unlike a maximum, this keeps a NaN
    if dy_ptr is None:
        factor = positive
    else:
        factor = 2.0 * tl.load(dy_ptr + rows * dy_stride + columns, mask=mask).to(tl.float32)
    tl.store(out_ptr + rows * WIDTH + columns, positive * factor, mask=mask)
