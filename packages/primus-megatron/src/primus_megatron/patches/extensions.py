"""Keeps Transformer Engine and Apex from Megatron. This module must not import Megatron.

Where an image has them, Megatron takes their optimizer and kernels unasked. That optimizer counts its steps
in another place, so the fused step would start its bias correction again on every resume.
"""

from typing import Any

_MODULES = (
    "transformer_engine",
    "transformer_engine_torch",
    "apex",
    "amp_C",
    "fused_weight_gradient_mlp_cuda",
)


def hide(modules: dict[str, Any]) -> dict[str, Any]:
    """Takes `sys.modules`, where None makes an import fail as if the package were absent."""
    for name in _MODULES:
        modules.setdefault(name, None)
    return modules
