import torch
from torch import Tensor

from primus_kernels._runtime.checks import (
    FP32,
    check_dtype,
    check_rows,
    check_same_device,
    check_tensor,
)
from primus_kernels._runtime.library import define_op
from primus_kernels._weight_grad.deferred import now_or_later


def accumulate_weight_grad(weight_grad: Tensor, grad_output: Tensor, input: Tensor) -> None:
    """Add a linear layer's weight gradient, `grad_output.T @ input`, to the fp32 `weight_grad` in place.

    On a GPU this is one matmul that adds into its output, so the gradient is never rounded to the
    operands' dtype and takes no pass of its own. Shapes: [out, in], [..., out] and [..., in].
    """
    op = "accumulate_weight_grad"
    check_rows(op, "grad_output", grad_output)
    check_rows(op, "input", input)
    check_dtype(op, "grad_output", grad_output)
    check_tensor(op, "input", input, [*grad_output.shape[:-1], "in"], (grad_output.dtype,))
    check_tensor(op, "weight_grad", weight_grad, [grad_output.shape[-1], input.shape[-1]], FP32)
    check_same_device(op, weight_grad=weight_grad, grad_output=grad_output, input=input)
    with torch.no_grad():
        now_or_later(_accumulate, weight_grad, grad_output, input)


def add_matmul(total: Tensor, a: Tensor, b: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> None:
    """Set the fp32 `total` to `beta * total + alpha * a @ b`. With `beta=0` its old contents are not read."""
    if total.is_cuda and a.dtype != torch.float32:
        torch.addmm(total, a, b, out_dtype=torch.float32, beta=beta, alpha=alpha, out=total)
    else:
        total.addmm_(a.float(), b.float(), beta=beta, alpha=alpha)


def _launch(weight_grad: Tensor, grad_output: Tensor, input: Tensor) -> None:
    outputs, inputs = weight_grad.shape
    add_matmul(weight_grad, grad_output.reshape(-1, outputs).t(), input.reshape(-1, inputs))


_accumulate = define_op("accumulate_weight_grad", _launch, lambda *_: None, mutates=["weight_grad"])
