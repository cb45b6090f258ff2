"""The dense feed-forward block."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from primus_kernels import fp8_swiglu_mlp, geglu, geglu_mlp, has_hopper_mlp, squared_relu, swiglu, swiglu_mlp
from primus_kernels.layers.host import Scope
from primus_kernels.layers.linear import Linear
from primus_kernels.layers.micro_batch import MicroBatch

ACTIVATIONS: dict[str, Any] = {"swiglu": swiglu, "geglu": geglu, "relu2": squared_relu}
_FUSED = {"swiglu": swiglu_mlp, "geglu": geglu_mlp}


def first_projections(width: int, activation: str) -> dict[str, int]:
    return {"up_proj": width} if activation == "relu2" else {"gate_proj": width, "up_proj": width}


class MLP:
    def __init__(self, scope: Scope, *, width: int, activation: str) -> None:
        host = self._host = scope.host
        self._gate_up = Linear(scope, first_projections(width, activation), host.hidden_size, "column")
        self._down = Linear(scope, {"down_proj": host.hidden_size}, width, "row")
        self._activation = partial(ACTIVATIONS[activation], impl=host.impl)
        # With a gate, one op can take the place of both linears, unless each needs its adapter.
        self._kind, fusable = activation, activation in _FUSED and not (host.lora or host.fp8_weights)
        self._fp8 = fusable and activation == "swiglu" and self._down.fp8
        plain = fusable and not (
            host.fp8 or host.recomputes or host.tensor.size > 1 or host.impl == "reference"
        )
        rows = torch.empty(0, host.hidden_size, dtype=host.dtype, device=host.device)
        self._may_fuse = plain and rows.is_cuda
        self._shape = rows.new_empty(()).expand(host.hidden_size, width)

    def __call__(self, x: Tensor, batch: MicroBatch | None = None) -> Tensor:
        if self._fp8 or (self._may_fuse and has_hopper_mlp(x, self._shape)):
            return self._fused(x)
        inner = self._gate_up(x)
        if self._down.adapter:
            # The widest input that a layer would keep, and only for one small gradient.
            with self._host.unsaved(partial(self._activation, inner)) as activated:
                return self._down(activated)
        return self._host.chain("activation", self._activation, self._down, inner)

    def _fused(self, x: Tensor) -> Tensor:
        host, x = self._host, self._host.gather(x)
        with (
            self._gate_up.weights.matrix() as (gate_up, first),
            self._down.weights.matrix() as (down, second),
        ):
            buffers = None if first is None or second is None else (first, second)
            if not self._fp8:
                return _FUSED[self._kind](x, gate_up, down, weight_grads=buffers, impl=host.impl)
            part = fp8_swiglu_mlp(
                *(x, gate_up, down),
                weight_grads=buffers,
                weight_cache=host.fp8_cache if torch.is_grad_enabled() else None,
                recompute="activation" in host.recomputes,
                impl=host.impl,
            )
        return host.scatter(part)
