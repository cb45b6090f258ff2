"""The model converter that puts primus-kernels into TorchTitan's layers.

Only the classes change, so the parameters keep their names and a checkpoint loads on either path. No op here
both takes a weight and has two outputs: PyTorch's zero-bubble schedules get such a weight's gradient wrong.
"""

from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torchtitan.models.moe.moe import GroupedExperts
from torchtitan.models.qwen3.model.model import Attention, FeedForward

from primus_core.training import Run
from primus_kernels import rms_norm, swiglu
from primus_titan.model.attention import JoinedAttention, TunedAttention, can_join
from primus_titan.model.decoder import Decoder
from primus_titan.model.experts import Mixture
from primus_titan.model.fp8 import use_fp8
from primus_titan.model.joined import paired_linear, summed_linear
from primus_titan.model.residual import AddingNorm, FusedBlock
from primus_titan.model.shards import Impl, local
from primus_titan.model.sums import SummedEmbedding, Sums
from primus_titan.model.tuned_experts import TunedExperts, TunedMixture


class TunedNorm(nn.RMSNorm):
    impl: Impl
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        y = rms_norm(local(x), local(self.weight), eps=self.eps, impl=self.impl)
        return DTensor.from_local(y, x.device_mesh, x.placements) if isinstance(x, DTensor) else y


class TunedFeedForward(FeedForward):
    impl: Impl
    sums: Sums | None

    def forward(self, x: Tensor) -> Any:
        x, gate, up = local(x), local(self.w1.weight), local(self.w3.weight)
        if not self.sums:
            return self.w2(swiglu(paired_linear(x, gate, up), impl=self.impl))
        inner = swiglu(summed_linear(x, gate, up, sums=self.sums), impl=self.impl)
        return summed_linear(inner, self.w2.weight, sums=self.sums)


class KernelConverter:
    def __init__(self, run: Run, impl: Impl, sums: Sums | None, job_config: Any, parallel_dims: Any) -> None:
        self._run, self._impl, self._sums = run, impl, sums
        self._tuned: dict[type, type] = {
            nn.RMSNorm: TunedNorm,
            Attention: TunedAttention,
            Mixture: TunedMixture,
            GroupedExperts: TunedExperts,
        }
        # A zero-bubble schedule could not split a joined linear's backward pass, and would run all of it twice.
        if "ZeroBubble" not in job_config.parallelism.pipeline_parallel_schedule:
            self._tuned[FeedForward] = TunedFeedForward
        if sums:
            self._tuned[nn.Embedding] = SummedEmbedding
            if run.plan.precision != "fp8" and can_join(run.experiment.model):
                self._tuned[Attention] = JoinedAttention

    def convert(self, model: Decoder) -> None:
        model.rotary_table = False
        for module in model.modules():
            if tuned := self._tuned.get(type(module)):
                module.__class__, module.impl, module.sums = tuned, self._impl, self._sums
        # A recomputed layer would keep both tensors of its input.
        if self._sums and self._run.experiment.train.recompute == "none":
            model.norm.__class__ = AddingNorm
            for layer in model.layers.values():
                layer.__class__ = FusedBlock
        if self._run.plan.precision == "fp8":
            use_fp8(self._run, model, self._impl)

    def post_optimizer_hook(self, model: Any) -> None:
        """The kernels keep nothing between steps."""
