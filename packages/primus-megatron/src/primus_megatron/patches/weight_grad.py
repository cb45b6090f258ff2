"""Weight gradients added straight to their fp32 buffers: the linears' in place of Apex, and the embedding's."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from primus_kernels import accumulate_embedding_grad, accumulate_weight_grad
from primus_megatron.patches.kernels import kernel_impl


def available(original: bool) -> bool:
    return True


def extension(original: Any) -> Any:
    return original or SimpleNamespace(wgrad_gemm_accum_fp32=None)


def accumulate(original: Any) -> Callable[[Tensor, Tensor, Tensor], None]:
    return lambda inputs, grad_output, main_grad: accumulate_weight_grad(main_grad, grad_output, inputs)


def any_length(original: Any) -> Callable[..., bool]:
    """Megatron's own kernel takes 3,073 to 8,192 tokens, and otherwise builds a gradient for every row."""
    return lambda ids, grad, main_grad: True


def accumulate_rows(original: Any) -> Callable[[Tensor, Tensor, Tensor], None]:
    return lambda ids, grad, main_grad: accumulate_embedding_grad(main_grad, grad, ids, impl=kernel_impl())
