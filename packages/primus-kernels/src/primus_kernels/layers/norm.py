"""RMSNorm, alone or fused with the residual add before it."""

from typing import Any

from torch import Tensor

from primus_kernels import add_rms_norm, rms_norm
from primus_kernels.layers.host import Scope


class RMSNorm:
    def __init__(self, scope: Scope, width: int | None = None, eps: float | None = None) -> None:
        host = self._host = scope.host
        self.weight = scope.parameter("weight", width or host.hidden_size)
        self._options: dict[str, Any] = {
            "eps": eps or host.norm_eps,
            "zero_centered": host.zero_centered_norms,
            "impl": host.impl,
        }

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm(x.to(self._host.dtype), self.weight(), **self._options)

    def after_add(self, branch: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The norm of the sum, and the sum."""
        return add_rms_norm(branch, residual, self.weight(), **self._options)
