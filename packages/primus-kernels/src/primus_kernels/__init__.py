"""Triton kernels for training language models on NVIDIA and AMD GPUs.

Every op takes `impl`: "auto" runs the kernel on a GPU and the PyTorch reference elsewhere, "triton" raises
rather than fall back, and "reference" runs anywhere.
"""

from primus_kernels._adamw.op import adamw_step
from primus_kernels._cross_entropy.op import linear_cross_entropy, linear_cross_entropy_into
from primus_kernels._norm.op import add_rms_norm, rms_norm
from primus_kernels._rope.context_parallel import context_parallel_positions
from primus_kernels._rope.op import rope
from primus_kernels._rope.split_qkv import split_qkv_rope
from primus_kernels._runtime.dispatch import Choice, choices
from primus_kernels._swiglu.op import swiglu
from primus_kernels._weight_grad.op import accumulate_weight_grad

__all__ = [
    "Choice",
    "accumulate_weight_grad",
    "adamw_step",
    "add_rms_norm",
    "choices",
    "context_parallel_positions",
    "linear_cross_entropy",
    "linear_cross_entropy_into",
    "rms_norm",
    "rope",
    "split_qkv_rope",
    "swiglu",
]
