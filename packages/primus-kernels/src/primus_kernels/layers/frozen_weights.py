"""A projection's weights that never train, whole or in NF4. They are plain tensors, which no engine knows of."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from primus_kernels._nf4.op import BLOCK, nf4_dequantize, nf4_quantize
from primus_kernels.layers.host import Host, Projection

Source = Callable[[str], NDArray[Any]]
"""From a tensor's name to its whole value."""


class FrozenWeights:
    """`load_frozen` gives them their values."""

    module: Any = None

    def __init__(self, host: Host, owner: nn.Module, projection: Projection) -> None:
        self._host, self._projection = host, projection
        load_later(owner, self._load)

    @contextmanager
    def matrix(self, *, accumulate: bool = True) -> Iterator[tuple[Tensor, Tensor | None]]:
        if not self._host.quantized:
            yield self._stored[0], None
            return
        with self._host.unsaved(partial(nf4_dequantize, *self._stored, impl=self._host.impl)) as weight:
            yield weight, None

    def bias(self) -> Tensor:
        return self._bias

    def _load(self, source: Source) -> None:
        host, projection = self._host, self._projection
        ranks = host.tensor.size if projection.split.endswith("row") else 1

        def weight(name: str) -> list[Tensor]:
            # Quantized whole and then split, so that its values are the same on every layout.
            whole, run = (
                on_device(source(f"{name}.weight"), host),
                math.gcd(BLOCK, projection.inputs // ranks),
            )
            stored = nf4_quantize(whole, scale_every=run) if host.quantized else [whole]
            return [each.chunk(ranks, 1)[host.tensor.rank % ranks] for each in stored]

        self._stored = self._joined(weight)
        if projection.bias:
            (self._bias,) = self._joined(lambda name: [on_device(source(f"{name}.bias"), host)])

    def _joined(self, read: Callable[[str], list[Tensor]]) -> list[Tensor]:
        """This rank's rows of the parts end to end, stacked for its experts."""
        host, projection = self._host, self._projection
        rows = torch.as_tensor(projection.own_rows(host.tensor), device=host.device)

        def fused(names: list[str]) -> list[Tensor]:
            return [torch.cat(parts)[rows] for parts in zip(*map(read, names), strict=True)]

        if not projection.experts:
            return fused(list(projection.parts))
        own = np.split(np.arange(projection.experts), host.expert.size)[host.expert.rank]
        paths = [name.rpartition(".") for name in projection.parts]
        experts = [fused([f"{stack}.{number}.{part}" for stack, _, part in paths]) for number in own]
        return [torch.stack(each) for each in zip(*experts, strict=True)]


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
