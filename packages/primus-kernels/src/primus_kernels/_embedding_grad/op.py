import torch
from torch import Tensor

from primus_kernels._embedding_grad import kernel, reference
from primus_kernels._runtime.checks import (
    FP32,
    INTEGERS,
    check_dtype,
    check_rows,
    check_same_device,
    check_tensor,
)
from primus_kernels._runtime.chips import cdiv, chip_of, next_power_of_2
from primus_kernels._runtime.dispatch import Impl, use_triton
from primus_kernels._runtime.layout import as_rows
from primus_kernels._runtime.library import define_op

# Rows and columns that a program holds at once, and the elements of each thread.
_SETTINGS = {"default": (4, 1024, 32)}


def accumulate_embedding_grad(
    weight_grad: Tensor, grad_output: Tensor, ids: Tensor, *, impl: Impl = "auto"
) -> None:
    """Add an embedding's gradient to the fp32 `weight_grad` in place, touching only the rows in `ids`.

    Shapes: [vocabulary, width], [..., width] and [...]. An id out of range raises on a CPU; on a GPU, where
    checking would stall the host, the kernel leaves it out.
    """
    op = "accumulate_embedding_grad"
    check_rows(op, "grad_output", grad_output)
    check_dtype(op, "grad_output", grad_output)
    check_tensor(op, "weight_grad", weight_grad, ["vocabulary", grad_output.shape[-1]], FP32, contiguous=True)
    check_tensor(op, "ids", ids, grad_output.shape[:-1], INTEGERS)
    check_same_device(op, weight_grad=weight_grad, grad_output=grad_output, ids=ids)
    if ids.device.type == "cpu" and not torch.compiler.is_compiling():
        wrong = ids[(ids < 0) | (ids >= len(weight_grad))]
        if wrong.numel():
            raise ValueError(f"{op}: id {int(wrong[0])} is not in the vocabulary of {len(weight_grad)}")
    accumulate = _accumulate if use_triton(op, impl, ids) else reference.accumulate
    with torch.no_grad():
        accumulate(weight_grad, grad_output, ids)


def _launch(weight_grad: Tensor, grad_output: Tensor, ids: Tensor) -> None:
    (vocabulary, width), dy, chip = weight_grad.shape, as_rows(grad_output), chip_of(ids)
    rows, widest, per_thread = chip.select(_SETTINGS)
    block = min(next_power_of_2(width), widest)
    ordered, order = ids.flatten().sort(stable=True)
    kernel.embedding_grad[(len(order), cdiv(width, block))](
        weight_grad, dy, ordered, order, dy.stride(0), len(order), vocabulary, width, rows, block,
        num_warps=chip.warps(rows * block, per_thread),
    )  # fmt: skip


_accumulate = define_op("accumulate_embedding_grad", _launch, lambda *_: None, mutates=["weight_grad"])
