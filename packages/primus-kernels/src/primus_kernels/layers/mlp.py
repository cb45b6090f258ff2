"""The dense feed-forward block."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu

from primus_kernels import fp8_swiglu_mlp, has_hopper_mlp, swiglu, swiglu_mlp
from primus_kernels.layers.host import Scope
from primus_kernels.layers.linear import Linear
from primus_kernels.layers.micro_batch import MicroBatch


class MLP:
    def __init__(self, scope: Scope, *, width: int, activation: str) -> None:
        host = self._host = scope.host
        self._gate_up = Linear(scope, {"gate_proj": width, "up_proj": width}, host.hidden_size, "column")
        self._down = Linear(scope, {"down_proj": host.hidden_size}, width, "row")
        activations: dict[str, Any] = {"swiglu": partial(swiglu, impl=host.impl), "geglu": _GeGLU.apply}
        self._activation = activations[activation]
        # With SwiGLU, one op can take the place of both linears, unless each needs its adapter.
        fusable = activation == "swiglu" and not host.lora
        self._fp8 = fusable and self._down.fp8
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
                return swiglu_mlp(x, gate_up, down, weight_grads=buffers, impl=host.impl)
            part = fp8_swiglu_mlp(
                *(x, gate_up, down),
                weight_grads=buffers,
                weight_cache=host.fp8_cache if torch.is_grad_enabled() else None,
                recompute="activation" in host.recomputes,
                impl=host.impl,
            )
        return host.scatter(part)


class _GeGLU(torch.autograd.Function):
    """`gelu(gate) * up` with the tanh approximation. Like `swiglu`, it saves only its input."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        gate, up = gate_up.chunk(2, -1)
        return gelu(gate, approximate="tanh") * up

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        gate, up = ctx.saved_tensors[0].chunk(2, -1)
        for_gate = torch.ops.aten.gelu_backward(grad * up, gate, approximate="tanh")
        return torch.cat([for_gate, grad * gelu(gate, approximate="tanh")], -1)
