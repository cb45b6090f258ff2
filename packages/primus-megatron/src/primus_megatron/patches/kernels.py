"""Which implementation of the kernels this process uses.

Megatron calls the patches, and passes nothing of ours to them.
"""

from typing import Literal

type Impl = Literal["auto", "triton", "reference"]

_impl: Impl = "auto"


def use_kernels(impl: Impl) -> None:
    global _impl
    _impl = impl


def kernel_impl() -> Impl:
    return _impl
