"""A decoder that only runs forward, outside any engine: a reference model, or a teacher."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import embedding

from primus_kernels._frozen_layer.fp8 import has_e4m3
from primus_kernels.layers.frozen_dense import DenseLayers, are_plain
from primus_kernels.layers.frozen_weights import (
    Fp8Weights,
    FrozenWeights,
    Source,
    load_frozen,
    load_later,
    on_device,
)
from primus_kernels.layers.groups import Group
from primus_kernels.layers.host import Getter, Host, Projection, Scope, Split
from primus_kernels.layers.layer import Layer, Stream
from primus_kernels.layers.loss import FusedHead, answer_sums
from primus_kernels.layers.micro_batch import MicroBatch
from primus_kernels.layers.norm import RMSNorm
from primus_kernels.layers.objectives import Loss

_EMBEDDING, _OUTPUT = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(eq=False, kw_only=True)
class _FrozenHost(Host):
    source: Source

    def parameter(self, owner: nn.Module, name: str, shape: tuple[int, ...], split: Split) -> Getter:
        value = on_device(self.source(name), self).view(shape)
        if split in ("column", "row"):
            value = value.chunk(self.tensor.size, int(split == "row"))[self.tensor.rank].contiguous()
        return lambda: value

    def buffer(self, owner: nn.Module, name: str, size: int) -> Getter:
        value = torch.empty(size, dtype=torch.float32, device=self.device)
        # A layer may give it a default first.
        load_later(owner, lambda source: value.copy_(on_device(source(name), self, torch.float32)))
        return lambda: value

    def weights(self, owner: nn.Module, projection: Projection) -> FrozenWeights:
        rounded = self.fp8_weights and projection.split in ("column", "row")
        return (Fp8Weights if rounded else FrozenWeights)(self, owner, projection)

    def local(self, parameter: Tensor) -> Tensor:
        return parameter

    def with_buffer(self, parameter: Tensor) -> tuple[Tensor, None]:
        return parameter, None


class _Decoder:
    """Reads each part when it is asked for. `settings` are a `Host`'s."""

    def __init__(self, *, specs: Sequence[Any], tied: bool, **settings: Any) -> None:
        alone: dict[str, Any] = {"tensor": Group(), "context": Group(), "expert": Group(), "token_groups": []}
        self.host, self._specs, self._tied = _FrozenHost(**alone | settings), specs, tied

    def _matrix(self, name: str) -> Tensor:
        return on_device(self.host.source(name), self.host)

    def _embed(self, table: Tensor, batch: MicroBatch) -> Tensor:
        return embedding(batch.tokens.T.chunk(self.host.tensor.size)[self.host.tensor.rank], table)

    def _layer(self, number: int) -> Layer:
        layer = Layer(self.host, number, **vars(self._specs[number])).eval()
        layer.feeds_loss = number == len(self._specs) - 1
        layer.defers_add = not layer.feeds_loss
        load_frozen(layer, self.host.source)
        return layer

    def _final_norm(self) -> RMSNorm:
        return RMSNorm(Scope(self.host, nn.Module(), "model.norm."))

    def _head(self, table: Tensor) -> FusedHead:
        weight = table if self._tied else self._matrix(_OUTPUT)
        return FusedHead(self.host, len(weight), lambda: (weight, None), None)


class ReferenceModel(_Decoder):
    """Takes many rows through one layer at a time, so a model of any size runs on one device."""

    @torch.no_grad()
    def __call__(self, given: Sequence[Any], advance: Callable[[], None]) -> list[NDArray[Any]]:
        """The log-probability of each sample's answer, for each of core's batches. Each layer calls `advance`."""
        batches, table = [MicroBatch(each, self.host) for each in given], self._matrix(_EMBEDDING)
        streams: list[Any] = [self._embed(table, batch) for batch in batches]
        for number in range(len(self._specs)):
            layer = self._layer(number)
            for at, batch in enumerate(batches):
                streams[at] = layer(streams[at], batch)
            del layer  # before the next is read
            advance()
        norm, head = self._final_norm(), self._head(table)
        sums = [
            answer_sums(head.log_probs(norm(stream), batch), batch)
            for stream, batch in zip(streams, batches, strict=True)
        ]
        return [each.cpu().numpy() for each in sums]


class Teacher(_Decoder):
    """Stays on the device, with its layers split over the student's tensor and context ranks."""

    def __init__(self, student: Host, **settings: Any) -> None:
        super().__init__(
            **settings,
            dtype=student.dtype,
            device=student.device,
            tensor=student.tensor,
            context=student.context,
        )
        if self.host.fp8_weights:
            self._check_fp8()
        self._table = self._matrix(_EMBEDDING)
        self._layers: list[Callable[[Any, MicroBatch], Stream]]
        if are_plain(self.host, self._specs):
            self._layers = [DenseLayers(self.host, self.host.source, self._specs)]
        else:
            self._layers = [self._layer(number) for number in range(len(self._specs))]
        self._norm, self.head = self._final_norm(), self._head(self._table)

    def _check_fp8(self) -> None:
        if not has_e4m3(self.host.device):
            raise self.host.error(
                "distill.teacher_precision: fp8 needs an Ada, Hopper, MI350 or later GPU. Leave it out."
            )
        self.host.report("teacher's linear layers", "fp8", "distill.teacher_precision asks for it")

    @torch.no_grad()
    def __call__(self, batch: MicroBatch) -> Tensor:
        """The hidden states, as the final norm leaves them on this tensor rank."""
        stream: Stream = self._embed(self._table, batch)
        for layer in self._layers:
            stream = layer(stream, batch)
        assert isinstance(stream, Tensor)
        return self._norm(stream)


def distill(
    head: FusedHead, hidden: Tensor, batch: MicroBatch, *, teacher: Teacher, **options: float
) -> Loss:
    total, kl, labels = head.distillation_loss(hidden, batch, teacher.head, teacher(batch), **options)
    return total, {"kl": (kl, batch.count), "label_loss": (labels, batch.count)}
