"""The model converter that puts primus-kernels into TorchTitan's layers.

Only the classes change, so the parameters keep their names and a checkpoint loads on either path. No op here
both takes a weight and has two outputs: PyTorch's zero-bubble schedules get such a weight's gradient wrong.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torchtitan.models.moe.moe import GroupedExperts
from torchtitan.models.qwen3.model.model import Attention, FeedForward

from primus_core.training import Run
from primus_kernels import rms_norm, swiglu
from primus_titan.model.attention import TunedAttention
from primus_titan.model.decoder import Decoder
from primus_titan.model.experts import Mixture
from primus_titan.model.fp8 import use_fp8
from primus_titan.model.shards import Impl, local
from primus_titan.model.tuned_experts import TunedExperts, TunedMixture


class TunedNorm(nn.RMSNorm):
    impl: Impl
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        y = rms_norm(local(x), local(self.weight), eps=self.eps, impl=self.impl)
        return DTensor.from_local(y, x.device_mesh, x.placements) if isinstance(x, DTensor) else y


class TunedFeedForward(FeedForward):
    impl: Impl

    def forward(self, x: Tensor) -> Any:
        return self.w2(
            swiglu(_gate_and_up(local(x), local(self.w1.weight), local(self.w3.weight)), impl=self.impl)
        )


class _GateAndUp(torch.autograd.Function):
    """One matmul for both. The joined weight is not saved, or it would outlive FSDP's resharding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(x, gate, up)
        return x @ torch.cat([gate, up]).T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        x, gate, up = ctx.saved_tensors
        return gradient @ torch.cat([gate, up]), *(gradient.flatten(0, 1).T @ x.flatten(0, 1)).chunk(2)


_gate_and_up: Callable[..., Tensor] = _GateAndUp.apply


class KernelConverter:
    def __init__(self, run: Run, impl: Impl, job_config: Any, parallel_dims: Any) -> None:
        self._run, self._impl = run, impl
        self._tuned: dict[type, type] = {
            nn.RMSNorm: TunedNorm,
            Attention: TunedAttention,
            Mixture: TunedMixture,
            GroupedExperts: TunedExperts,
        }
        # A zero-bubble schedule could not split _GateAndUp's backward pass, and would run all of it twice.
        if "ZeroBubble" not in job_config.parallelism.pipeline_parallel_schedule:
            self._tuned[FeedForward] = TunedFeedForward

    def convert(self, model: Decoder) -> None:
        model.rotary_table = False
        for module in model.modules():
            if tuned := self._tuned.get(type(module)):
                module.__class__, module.impl = tuned, self._impl
        if self._run.plan.precision == "fp8":
            use_fp8(self._run, model, self._impl)

    def post_optimizer_hook(self, model: Any) -> None:
        """The kernels keep nothing between steps."""
