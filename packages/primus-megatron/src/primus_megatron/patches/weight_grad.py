"""Apex's fused weight-gradient extension, on cuBLAS through torch."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from primus_kernels import accumulate_weight_grad


def available(original: bool) -> bool:
    return True


def extension(original: Any) -> Any:
    return original or SimpleNamespace(wgrad_gemm_accum_fp32=None)


def accumulate(original: Any) -> Callable[[Tensor, Tensor, Tensor], None]:
    return lambda inputs, grad_output, main_grad: accumulate_weight_grad(main_grad, grad_output, inputs)
