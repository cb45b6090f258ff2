"""A projection's weights that never train, whole, in NF4 or in FP8. No engine knows of them."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from primus_kernels._frozen_layer.fp8 import Fp8Weight, frozen_fp8_linear
from primus_kernels._nf4.op import BLOCK, dequantizer, nf4_quantize
from primus_kernels.layers.host import Host, Projection

Source = Callable[[str], NDArray[Any]]
"""From a tensor's name to its whole value."""

_VALUES_AT_ONCE = 2**26


class FrozenWeights:
    """`load_frozen` gives them their values."""

    module: Any = None

    def __init__(self, host: Host, owner: nn.Module, projection: Projection) -> None:
        self._host, self._projection = host, projection
        self._quantized = host.quantized and not projection.embedding
        load_later(owner, self._load)

    @contextmanager
    def matrix(self, *, accumulate: bool = True) -> Iterator[tuple[Tensor, Tensor | None]]:
        if not self._quantized:
            yield self._stored[0], None
            return
        with self._host.unsaved(self._dequantize) as weight:
            yield weight, None

    def bias(self) -> Tensor:
        return self._bias

    def _load(self, source: Source) -> None:
        host, projection = self._host, self._projection
        ranks = host.tensor.size if projection.split.endswith("row") else 1
        run = math.gcd(BLOCK, projection.inputs // ranks)

        def stacked(names: list[str], kind: str) -> Tensor:
            values = [source(f"{name}.{kind}") for name in names]
            return on_device(np.stack(values) if values[1:] else values[0][None], host)

        def weights(names: list[str]) -> list[Tensor]:
            # Quantized whole and then split, so that the values are the same on every layout.
            whole = stacked(names, "weight")
            stored = nf4_quantize(whole, scale_every=run) if self._quantized else [whole]
            return [each.chunk(ranks, -1)[host.tensor.rank % ranks] for each in stored]

        self._stored = self._joined(weights)
        if self._quantized:
            self._dequantize = dequantizer(self._stored[0], self._stored[1], host.impl)
        if projection.bias:
            (self._bias,) = self._joined(lambda names: [stacked(names, "bias")])

    def _joined(self, read: Callable[[list[str]], list[Tensor]]) -> list[Tensor]:
        """This rank's rows of the parts end to end, stacked for its experts. `read` stacks the named tensors."""
        host, projection = self._host, self._projection
        rows = torch.as_tensor(projection.own_rows(host.tensor), device=host.device)

        def fused(parts: list[list[str]]) -> list[Tensor]:
            return [torch.cat(each, 1).index_select(1, rows) for each in zip(*map(read, parts), strict=True)]

        if not projection.experts:
            return [each[0] for each in fused([[name] for name in projection.parts])]
        own = np.split(np.arange(projection.experts), host.expert.size)[host.expert.rank]
        # Small experts go several at a time, where that cuts the blocks as each alone would have them.
        sizes = [outputs * projection.inputs for outputs in projection.parts.values()]
        together = 1 if any(size % BLOCK for size in sizes) else max(_VALUES_AT_ONCE // sum(sizes), 1)
        paths = [name.rpartition(".") for name in projection.parts]
        stacks = [
            fused(
                [
                    [f"{stack}.{number}.{part}" for number in own[at : at + together]]
                    for stack, _, part in paths
                ]
            )
            for at in range(0, len(own), together)
        ]
        return [torch.cat(each) for each in zip(*stacks, strict=True)]


class Fp8Weights(FrozenWeights):
    """Of a column-parallel or row-parallel layer. They have no `matrix`, and run as an engine's own linear does."""

    def module(self, x: Tensor) -> tuple[Tensor, None]:
        host, by_rows = self._host, self._projection.split == "row"
        y = frozen_fp8_linear(x if by_rows else host.gather(x), self._weight, host.impl)
        y = y + self._bias if self._projection.bias else y
        return host.scatter(y) if by_rows else y, None

    def _load(self, source: Source) -> None:
        super()._load(source)
        self._weight = Fp8Weight.of(self._stored.pop())


def load_later(owner: nn.Module, load: Callable[[Source], Any]) -> None:
    vars(owner).setdefault("frozen_loaders", []).append(load)


def load_frozen(model: nn.Module, source: Source) -> None:
    """One tensor at a time, so that no more of a quantized model is ever whole."""
    for module in model.modules():
        for load in vars(module).pop("frozen_loaders", ()):
            load(source)


def on_device(values: NDArray[Any], host: Host, dtype: torch.dtype | None = None) -> Tensor:
    return as_tensor(values).to(host.device).to(dtype or host.dtype)


def as_tensor(values: NDArray[Any]) -> Tensor:
    # As bytes, since torch cannot take NumPy's bfloat16.
    raw = torch.from_numpy(np.require(values, requirements=["C", "W"]).view(np.uint8))
    return raw.view(getattr(torch, values.dtype.name))
