from typing import Any, NamedTuple

import torch
from torch import Tensor

from primus_kernels._experts import kernel, reference
from primus_kernels._runtime.checks import check_dtype, check_same_device, check_shape
from primus_kernels._runtime.chips import cdiv, chip_of
from primus_kernels._runtime.dispatch import Impl, use_triton, warn_of_wrong_products
from primus_kernels._runtime.library import define_op
from primus_kernels._swiglu.op import swiglu


class _Settings(NamedTuple):
    tile: int
    row_bytes: int  # of one column, in each step of the loop over an expert's rows
    warps: int
    stages: int


# Two programs fit a processor, so that one adds to memory while the other multiplies.
_SETTINGS = {
    "default": _Settings(128, 128, 8, 3),
    "sm_90": _Settings(128, 64, 4, 4),
    "amd": _Settings(128, 64, 4, 2),
    "interpreter": _Settings(16, 64, 1, 1),
}


def moe_experts(
    x: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    offsets: Tensor,
    *,
    weight_grads: tuple[Tensor, Tensor] | None = None,
    impl: Impl = "auto",
) -> Tensor:
    """Apply each expert's SwiGLU MLP to its own rows of `x`, with two grouped matrix products.

    PyTorch has a grouped kernel for bf16. In other dtypes it waits for the device and loops over experts.

    Args:
        x: [rows, width], in expert order as `moe_permute` leaves it.
        gate_up_weight: [experts, 2 * ffn, width], the gate's rows first.
        down_weight: [experts, width, ffn].
        offsets: int32 [experts], the row at which each expert ends. Later rows give zeros.
        weight_grads: contiguous fp32 tensors shaped as the two weights. The backward adds their gradients to
            these inside the product, unrounded, and returns none.
    """
    op = "moe_experts"
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        x, gate_up_weight, down_weight = x.to(dtype), gate_up_weight.to(dtype), down_weight.to(dtype)
    check_dtype(op, "x", x)
    check_dtype(op, "gate_up_weight", gate_up_weight, (x.dtype,))
    check_dtype(op, "down_weight", down_weight, (x.dtype,))
    check_dtype(op, "offsets", offsets, (torch.int32,))
    check_shape(op, "x", x, ["rows", "width"])
    check_shape(op, "down_weight", down_weight, ["experts", x.shape[1], "ffn"])
    experts, width, ffn = down_weight.shape
    check_shape(op, "gate_up_weight", gate_up_weight, [experts, 2 * ffn, width])
    check_shape(op, "offsets", offsets, [experts])
    check_same_device(op, x=x, gate_up_weight=gate_up_weight, down_weight=down_weight, offsets=offsets)
    if down_weight.numel() == 0:
        raise ValueError(f"{op}: down_weight is empty, with shape {list(down_weight.shape)}")
    triton = use_triton(op, impl, x)
    multiple = 16 // x.element_size()
    if triton and (width % multiple or ffn % multiple):
        raise ValueError(
            f"{op}: the width ({width}) and ffn ({ffn}) must be multiples of {multiple} in {x.dtype}"
        )
    totals = weight_grads or (None, None)
    for total, weight in zip(totals, (gate_up_weight, down_weight), strict=True):
        if total is not None:
            check_dtype(op, "weight_grads", total, (torch.float32,))
            check_shape(op, "weight_grads", total, weight.shape)
            check_same_device(op, x=x, weight_grads=total)
            if not total.is_contiguous():
                raise ValueError(
                    f"{op}: weight_grads must be contiguous, but one has strides {total.stride()}"
                )
    inner = swiglu(_linear(x, gate_up_weight, offsets, totals[0], triton), impl=impl)
    return _linear(inner, down_weight, offsets, totals[1], triton)


def _linear(x: Tensor, weight: Tensor, offsets: Tensor, total: Tensor | None, triton: bool) -> Tensor:
    if total is None:
        return _product(x, weight, offsets, True) if triton else reference.grouped_linear(x, weight, offsets)
    y: Tensor = _LinearInto.apply(x, weight, offsets, total, triton)  # type: ignore[no-untyped-call]
    return y


class _LinearInto(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, offsets: Tensor, total: Tensor, triton: bool) -> Tensor:
        ctx.save_for_backward(x, weight, offsets)
        ctx.total, ctx.triton = total, triton
        return _linear(x, weight, offsets, None, triton)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, offsets = ctx.saved_tensors
        if ctx.needs_input_grad[1]:
            (_add_grads if ctx.triton else reference.add_expert_grads)(ctx.total, dy, x, offsets)
        dx = (
            _product(dy, weight, offsets, False)
            if ctx.triton
            else reference.grouped_linear(dy, weight.mT, offsets)
        )
        return dx, None, None, None, None


def _operand(tensor: Tensor) -> Tensor:
    """The grouped kernel needs dense rows that start on a 16-byte boundary."""
    usable = tensor.is_contiguous() and tensor.stride(-2) == tensor.shape[-1] and tensor.data_ptr() % 16 == 0
    return tensor if usable else tensor.clone(memory_format=torch.contiguous_format)


def _launch_product(x: Tensor, weight: Tensor, offsets: Tensor, transpose: bool) -> Tensor:
    if x.shape[0] == 0:
        return _empty_product(x, weight, offsets, transpose)
    weight, offsets = _operand(weight), offsets.contiguous()
    y = torch._grouped_mm(_operand(x), weight.mT if transpose else weight, offs=offsets)
    chip = chip_of(y)
    kernel.clear_unused_rows[(4 * chip.processors,)](
        y, offsets, y.shape[0], offsets.shape[0], y.shape[1], 1024, num_warps=chip.warps(1024)
    )
    return y


def _empty_product(x: Tensor, weight: Tensor, offsets: Tensor, transpose: bool) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[1 if transpose else 2]))


def _empty_weight_grad(dy: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    return x.new_empty((offsets.shape[0], dy.shape[1], x.shape[1]))


def _launch_weight_grad(dy: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    if x.shape[0] == 0:
        return _empty_weight_grad(dy, x, offsets).zero_()
    return torch._grouped_mm(_operand(dy).t(), _operand(x), offs=offsets.contiguous())


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.transpose = inputs[3]


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, offsets = ctx.saved_tensors
    dx = _product(dy, weight, offsets, not ctx.transpose) if ctx.needs_input_grad[0] else None
    left, right = (dy, x) if ctx.transpose else (x, dy)
    return dx, _weight_grad(left, right, offsets) if ctx.needs_input_grad[1] else None, None, None


def _launch_add_grads(total: Tensor, dy: Tensor, x: Tensor, offsets: Tensor) -> None:
    warn_of_wrong_products(x)
    (experts, outputs, inputs), settings = total.shape, chip_of(x).select(_SETTINGS)
    kernel.add_expert_grads[(experts * cdiv(outputs, settings.tile) * cdiv(inputs, settings.tile),)](
        total, dy.contiguous(), x.contiguous(), offsets.contiguous(), len(x), outputs, inputs, settings.tile,
        settings.row_bytes // x.element_size(), num_warps=settings.warps, num_stages=settings.stages,
    )  # fmt: skip


_product = define_op(
    "grouped_product", _launch_product, _empty_product, backward=_backward, setup_context=_save
)
_weight_grad = define_op("grouped_weight_grad", _launch_weight_grad, _empty_weight_grad)
_add_grads = define_op("add_expert_grads", _launch_add_grads, lambda *_: None, mutates=["total"])
