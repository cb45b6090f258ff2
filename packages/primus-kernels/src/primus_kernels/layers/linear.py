"""A tensor-parallel or grouped linear layer, with FP8 and LoRA."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from primus_kernels import accumulate_weight_grad, fp8_linear
from primus_kernels.layers.frozen_weights import FrozenWeights
from primus_kernels.layers.host import Projection, Scope, Split, Weights
from primus_kernels.layers.lora import Adapters, ExpertAdapters, grouped_linear
from primus_kernels.layers.overlap import ColumnLinear, RowLinear


def _weights(scope: Scope, projection: Projection) -> Weights:
    host = scope.host
    return (
        FrozenWeights(host, scope.owner, projection)
        if host.quantized
        else host.weights(scope.owner, projection)
    )


class Linear:
    def __init__(
        self, scope: Scope, parts: Mapping[str, int], inputs: int, split: Split, **options: Any
    ) -> None:
        """The arguments are `Projection`'s."""
        host = self.host = scope.host
        named = {scope.prefix + name: outputs for name, outputs in parts.items()}
        self.projection = projection = Projection(named, inputs, split, **options)
        self.weights = _weights(scope, projection)
        self.adapter = (
            Adapters(scope, projection) if any(f"{name}.lora_A" in host.lora for name in named) else None
        )
        self.fp8 = host.fp8 and split != "none"
        shape = len(projection.own_rows(host.tensor)), inputs // (host.tensor.size if split == "row" else 1)
        if self.fp8 and any(size % 16 for size in shape):
            self.fp8 = False
            host.report(
                " + ".join(parts), "bf16", "FP8 needs multiples of 16, and it is {} x {}".format(*shape)
            )

    def __call__(self, x: Tensor) -> Tensor:
        host, split = self.host, self.projection.split
        if host.overlaps_tensor and split != "none":
            return self._overlapped(x)
        if self.weights.module and not (self.fp8 or self.adapter):
            return self.weights.module(x)[0]
        x = host.gather(x) if split == "column" else x
        bias = self.weights.bias() if self.projection.bias else None
        with self.weights.matrix() as (weight, buffer):
            if self.fp8:
                cache = host.fp8_cache if torch.is_grad_enabled() else None
                y = fp8_linear(x, weight, weight_grad=buffer, weight_cache=cache, impl=host.impl)
                y = self.adapter.add_to(y, x) if self.adapter else y
            elif self.adapter:
                y = self.adapter(x, weight)
            else:
                y = (
                    linear(x, weight, bias)
                    if buffer is None
                    else _Accumulating.apply(x, weight, bias, buffer)
                )
                bias = None
        y = y if bias is None else y + bias
        return host.scatter(y) if split == "row" else y

    def _overlapped(self, x: Tensor) -> Tensor:
        assert not self.fp8
        assert not self.adapter
        function = ColumnLinear if self.projection.split == "column" else RowLinear
        with self.weights.matrix() as (weight, buffer):
            y: Tensor = function.apply(x, weight, buffer, self.host.tensor)
        return y + self.weights.bias() if self.projection.bias else y


class _Accumulating(torch.autograd.Function):
    """The weight's gradient is added to its fp32 buffer inside the GEMM."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, buffer: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.buffer = buffer
        return linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x = grad @ weight
        accumulate_weight_grad(ctx.buffer, grad, x)
        return for_x, None, grad.flatten(0, -2).sum(0) if ctx.needs_input_grad[2] else None, None


class GroupedLinear:
    """One linear layer for each of this rank's experts. `name` is that of their adapter."""

    def __init__(
        self, scope: Scope, name: str, parts: Mapping[str, int], inputs: int, split: Split, **options: Any
    ) -> None:
        host, named = scope.host, {scope.prefix + part: outputs for part, outputs in parts.items()}
        self.projection = projection = Projection(
            named, inputs, split if host.splits_experts else "expert", **options
        )
        self.weights = _weights(scope, projection)
        # Biases and adapters are whole on every tensor rank.
        self._rows = None
        if projection.split == "expert_column":
            self._rows = torch.as_tensor(projection.own_rows(host.tensor), device=host.device)
        self._terms = host.tensor.size if projection.split == "expert_row" else 1
        adapted, columns = f"{scope.prefix}{name}.lora_A" in host.lora, projection.own_columns(host.tensor)
        self.adapter = ExpertAdapters(scope, name, self._rows, columns) if adapted else None

    def __call__(self, rows: Tensor, offsets: Tensor, experts: slice) -> Tensor:
        """Through these of the rank's experts."""
        with self.weights.matrix(accumulate=False) as (weight, _):
            y = grouped_linear(rows, weight[experts], offsets)
        if self.adapter:
            y = y + self.adapter(rows, offsets, experts)
        if not self.projection.bias:
            return y
        bias = self.weights.bias().view(len(weight), -1)[experts]
        bias = bias / self._terms if self._rows is None else bias.index_select(1, self._rows)
        # An embedding's backward sorts its rows, so it adds them in the same order every time.
        return y + torch.nn.functional.embedding(owners_of_rows(rows, offsets), bias)


def owners_of_rows(rows: Tensor, offsets: Tensor) -> Tensor:
    """Each row's expert, from where the experts end."""
    return torch.bucketize(torch.arange(len(rows), device=rows.device), offsets, right=True)
