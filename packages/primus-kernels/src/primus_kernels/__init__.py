"""Triton kernels for training language models on NVIDIA and AMD GPUs.

Every op takes `impl`: "auto" runs the kernel on a GPU and the PyTorch reference elsewhere, "triton" raises
rather than fall back, and "reference" runs anywhere.
"""

from primus_kernels._runtime.dispatch import Choice, choices

__all__ = [
    "Choice",
    "choices",
]
