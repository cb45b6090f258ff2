"""Weight gradients added straight to their fp32 buffers: the linears' in place of Apex, and the embedding's."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from megatron.core.parallel_state import get_global_memory_buffer
from torch import Tensor

from primus_kernels import accumulate_embedding_grad, accumulate_weight_grad
from primus_kernels.layers import deferring
from primus_megatron.patches.kernels import kernel_impl


def available(original: bool) -> bool:
    return True


def extension(original: Any) -> Any:
    return original or SimpleNamespace(wgrad_gemm_accum_fp32=None)


def accumulate(original: Any) -> Callable[[Tensor, Tensor, Tensor], None]:
    def add(inputs: Tensor, grad_output: Tensor, main_grad: Tensor) -> None:
        accumulate_weight_grad(main_grad, grad_output, inputs)
        if deferring():  # the gathered sequence may lie in a buffer that the next layer would fill again
            get_global_memory_buffer().buffer.clear()

    return add


def any_length(original: Any) -> Callable[..., bool]:
    """Megatron's own kernel takes 3,073 to 8,192 tokens, and otherwise builds a gradient for every row."""
    return lambda ids, grad, main_grad: True


def accumulate_rows(original: Any) -> Callable[[Tensor, Tensor, Tensor], None]:
    return lambda ids, grad, main_grad: accumulate_embedding_grad(main_grad, grad, ids, impl=kernel_impl())
