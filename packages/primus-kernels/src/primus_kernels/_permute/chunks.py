from typing import Any

import torch
from torch import Tensor

from primus_kernels._permute import kernel, reference
from primus_kernels._runtime.checks import (
    INTEGERS,
    check_rows,
    check_same_device,
    check_tensor,
)
from primus_kernels._runtime.chips import cdiv, chip_of, next_power_of_2
from primus_kernels._runtime.dispatch import Impl, use_triton
from primus_kernels._runtime.layout import as_rows
from primus_kernels._runtime.library import define_op

_OP = "moe_reorder_chunks"


def moe_reorder_chunks(
    x: Tensor, sizes: Tensor, order: Tensor, *, inverse: bool = False, impl: Impl = "auto"
) -> Tensor:
    """Cut `x` [rows, width] into chunks of `sizes` rows and return them in `order`, a permutation.

    After an all-to-all this turns rank-major chunks into expert-major ones, and the same call with `inverse`
    turns them back. `sizes` and `order` are integers on the device of `x`. Rows past the chunks are zero.
    """
    check_tensor(_OP, "x", x, ["rows", "width"])
    check_rows(_OP, "x", x)
    check_tensor(_OP, "sizes", sizes, ["chunks"], INTEGERS)
    check_rows(_OP, "sizes", sizes)
    check_tensor(_OP, "order", order, sizes.shape, INTEGERS)
    check_same_device(_OP, x=x, sizes=sizes, order=order)
    # On a GPU these checks would stall the host; the kernel stays in bounds whatever the values.
    if x.device.type == "cpu" and not torch.compiler.is_compiling():
        if sorted(order.tolist()) != list(range(len(order))):
            raise ValueError(f"{_OP}: order must be a permutation, not {order.tolist()}")
        if sizes.min() < 0 or sizes.sum() > len(x):
            raise ValueError(f"{_OP}: chunks of {sizes.tolist()} rows do not fit in {len(x)}")
    reorder = _reorder if use_triton(_OP, impl, x) else reference.reorder_chunks
    return reorder(x, sizes, order, inverse)


def _launch(x: Tensor, sizes: Tensor, order: Tensor, inverse: bool) -> Tensor:
    x, output = as_rows(x), x.new_empty(x.shape)
    num_rows, width = x.shape
    chunks, rows = sizes.shape[0], 8
    block = min(next_power_of_2(width), 1024)
    kernel.reorder_chunks[(cdiv(num_rows, rows),)](
        x, output, sizes.contiguous(), order.contiguous(), x.stride(0), num_rows, inverse, chunks, width,
        next_power_of_2(chunks), rows, block, num_warps=chip_of(x).warps(rows * block, 64),
    )  # fmt: skip
    return output


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    sizes, order = ctx.saved_tensors
    return _reorder(grad, sizes, order, not ctx.options[0]), None, None, None


_reorder = define_op(_OP, _launch, backward=_backward, saves=slice(1, 3))
