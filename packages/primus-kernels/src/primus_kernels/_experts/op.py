from typing import Any

import torch
from torch import Tensor

from primus_kernels._experts import kernel, reference
from primus_kernels._runtime.checks import check_dtype, check_same_device, check_shape
from primus_kernels._runtime.chips import chip_of
from primus_kernels._runtime.dispatch import Impl, use_triton
from primus_kernels._runtime.library import define_op
from primus_kernels._swiglu.op import swiglu


def moe_experts(
    x: Tensor, gate_up_weight: Tensor, down_weight: Tensor, offsets: Tensor, *, impl: Impl = "auto"
) -> Tensor:
    """Apply each expert's SwiGLU MLP to its own rows of `x`, with two grouped matrix products.

    PyTorch has a grouped kernel for bf16. In other dtypes it waits for the device and loops over experts.

    Args:
        x: [rows, width], in expert order as `moe_permute` leaves it.
        gate_up_weight: [experts, 2 * ffn, width], the gate's rows first.
        down_weight: [experts, width, ffn].
        offsets: int32 [experts], the row at which each expert ends. Later rows give zeros.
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
    linear = _grouped_linear if triton else reference.grouped_linear
    return linear(swiglu(linear(x, gate_up_weight, offsets), impl=impl), down_weight, offsets)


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


def _grouped_linear(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    return _product(x, weight, offsets, True)


_product = define_op(
    "grouped_product", _launch_product, _empty_product, backward=_backward, setup_context=_save
)
_weight_grad = define_op("grouped_weight_grad", _launch_weight_grad, _empty_weight_grad)
