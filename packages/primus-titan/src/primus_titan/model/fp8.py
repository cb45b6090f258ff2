"""`train.precision: fp8`: the layers' linears in FP8. FSDP still gathers the weights in bf16."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Shard
from torchtitan.models.qwen3.model.model import FeedForward

from primus_core.training import Run
from primus_kernels import fp8_linear, fp8_swiglu_mlp
from primus_titan.model.decoder import Decoder
from primus_titan.model.shards import Impl, local


class _Linear(nn.Linear):
    impl: Impl

    def forward(self, x: Tensor) -> Tensor:
        y = fp8_linear(local(x), local(self.weight), impl=self.impl)
        if isinstance(self.weight, DTensor):
            split = Shard(y.ndim - 1) if self.weight.placements[0].is_shard(0) else Partial()
            y = DTensor.from_local(y, self.weight.device_mesh, [split])
        return y if self.bias is None else y + self.bias


class _FeedForward(FeedForward):
    impl: Impl

    def forward(self, x: Tensor) -> Any:
        return fp8_swiglu_mlp(x, (self.w1.weight, self.w3.weight), self.w2.weight, impl=self.impl)


def use_fp8(run: Run, model: Decoder, impl: Impl) -> None:
    ranks = run.experiment.parallel.tensor
    if run.experiment.model.moe:
        run.kernel("experts", "bf16", "their grouped products have no FP8 form here")
    for name, module in model.layers.named_modules():
        name = name.rpartition(".")[2]
        if type(module) is nn.Linear and name != "gate":  # a router's choices hang on small differences
            if _fits(module, name, ranks):
                module.__class__, module.impl = _Linear, impl  # type: ignore[assignment]
            else:
                shape = f"{module.out_features} x {module.in_features}"
                run.kernel(name, "bf16", f"FP8 needs multiples of 16 on each rank, and it is {shape}")
        elif isinstance(module, FeedForward):
            # Under tensor parallelism each linear's own hooks must run.
            fused = ranks == 1 and _fits(module.w2, "w2", ranks)
            module.__class__, module.impl = _FeedForward if fused else FeedForward, impl


def _fits(linear: nn.Linear, name: str, ranks: int) -> bool:
    outputs, inputs = linear.weight.shape
    split, whole = (inputs, outputs) if name in ("wo", "w2") else (outputs, inputs)
    return not (split % (16 * ranks) or whole % 16)
