"""What the shared layers get from TorchTitan: its meshes, and parameters as DTensors under its names.

The parts of a fused projection are stored apart, as in TorchTitan's own layers, so the two share checkpoints.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

from primus_core.training import Run, layer_settings
from primus_kernels.layers.groups import Group
from primus_kernels.layers.host import Getter, Host, Projection, Split, holder
from primus_kernels.layers.micro_batch import pick
from primus_titan.model.accumulation import Accumulator, gradient_placements
from primus_titan.model.names import stored_key

_PLACEMENTS: dict[Split, dict[str, Placement]] = {
    "none": {"tp": Replicate()},
    "column": {"tp": Shard(0)},
    "row": {"tp": Shard(1)},
    "expert": {"ep": Shard(0), "etp": Replicate()},
    "expert_column": {"ep": Shard(0), "etp": Shard(1)},
    "expert_row": {"ep": Shard(0), "etp": Shard(2)},
}


class Unit(nn.Module):
    """Holds parameters. FSDP gathers a module's when it is called, so this one runs what it is given."""

    def forward(self, function: Any, *inputs: Any) -> Any:
        return function(*inputs)


class TitanHost(Host):
    def __init__(self, run: Run, dims: Any, device: torch.device, job_config: Any) -> None:
        def group(name: str) -> Group:
            mesh = dims.get_optional_mesh(name)
            return Group(mesh and mesh.get_group())

        parallel, train = run.experiment.parallel, run.experiment.train
        self.dims = dims
        compiled = job_config.compile.enable and "model" in job_config.compile.components
        self.stays_whole = (parallel.shard == "optimizer" or dims.dp_shard * dims.cp == 1) and dims.pp == 1
        # A compiled layer can keep no state.
        self.defers_weight_grads = parallel.schedule != "1f1b" and train.kernels != "stock"
        plain = (self.stays_whole or self.defers_weight_grads) and not compiled and train.kernels != "stock"
        plain = plain and job_config.training.mixed_precision_reduce == "float32"
        self.accumulator = Accumulator() if plain and run.plan.layout.micro_batches > 1 else None
        super().__init__(
            **layer_settings(run),
            dtype=torch.float32 if run.plan.precision == "fp32" else torch.bfloat16,
            device=device,
            tensor=group("tp"),
            context=group("cp"),
            expert=group("ep"),
            token_groups=[group("tp"), group("loss")],
            compiled=compiled,
            checkpointed=compiled or train.recompute != "none",
        )

    def parameter(self, owner: nn.Module, name: str, shape: tuple[int, ...], split: Split) -> Getter:
        stored = self.register(owner, name, shape, split)
        return lambda: self.local(stored())

    def register(self, owner: nn.Module, name: str, shape: tuple[int, ...], split: Split) -> Getter:
        """Returns the parameter as it is stored. One that is there already is shared."""
        module, leaf = _holder(owner, name)
        if not hasattr(module, leaf):
            trained = not self.lora or name in self.lora
            value = torch.empty(shape, dtype=torch.float32 if trained else self.dtype, device="meta")
            if axes := {
                axis: how for axis, how in _PLACEMENTS[split].items() if self.dims.get_optional_mesh(axis)
            }:
                mesh = self.dims.get_mesh(list(axes))
                value = distribute_tensor(value, mesh, list(axes.values()), src_data_rank=None)
            module.register_parameter(leaf, nn.Parameter(value, trained))
        return partial(getattr, module, leaf)

    def buffer(self, owner: nn.Module, name: str, size: int) -> Getter:
        module, leaf = _holder(owner, name)
        module.register_buffer(leaf, torch.empty(size, dtype=torch.float32, device="meta"))
        return partial(getattr, module, leaf)

    def weights(self, owner: nn.Module, projection: Projection) -> "_Parts":
        return _Parts(self, owner, projection)

    def local(self, parameter: Tensor) -> Tensor:
        if not isinstance(parameter, DTensor):
            return parameter
        return parameter.to_local(grad_placements=gradient_placements(parameter))

    def with_buffer(self, parameter: Tensor) -> tuple[Tensor, Tensor | None]:
        if not isinstance(parameter, DTensor) and (accumulator := self.accumulator_of(parameter)):
            return accumulator.take(id(parameter), [parameter], lambda: parameter, lambda total: [total])
        return self.local(parameter), None

    def accumulator_of(self, parameter: Tensor) -> Accumulator | None:
        plain = self.defers_weight_grads or not isinstance(parameter, DTensor)  # autograd hands over no other
        fits = torch.is_grad_enabled() and parameter.requires_grad and plain
        return self.accumulator if fits else None


def _holder(owner: nn.Module, name: str) -> tuple[nn.Module, str]:
    key = stored_key(name).key
    return holder(owner, key.split(".", 2)[2] if key.startswith("layers.") else key, Unit)


class _Regroup:
    """A DTensor's rank stores one run of each part. This trades those rows for its share of each section."""

    def __init__(self, host: TitanHost, projection: Projection) -> None:
        group = self._group = host.tensor
        stored, wanted = (
            [projection.rows_of(rank, group.size, ordered=ordered) for rank in range(group.size)]
            for ordered in (False, True)
        )
        leaving = [np.flatnonzero(np.isin(stored[group.rank], rows)) for rows in wanted]
        arriving = [np.intersect1d(rows, wanted[group.rank]) for rows in stored]
        self._sizes = list(map(len, leaving)), list(map(len, arriving))
        self._leaving = torch.as_tensor(np.concatenate(leaving), device=host.device)
        self._arrived = torch.as_tensor(np.concatenate(arriving).argsort(), device=host.device)

    def __call__(self, rows: Tensor) -> Tensor:
        return pick(self._group.all_to_all(pick(rows, self._leaving), *self._sizes), self._arrived)


class _Parts:
    module: Any = None

    def __init__(self, host: TitanHost, owner: nn.Module, projection: Projection) -> None:
        self._host, stack = host, (projection.experts,) if projection.experts else ()

        def register(kind: str, split: Split, *rest: int) -> list[Getter]:
            return [
                host.register(owner, f"{name}.{kind}", (*stack, outputs, *rest), split)
                for name, outputs in projection.parts.items()
            ]

        self._weights = register("weight", projection.split, projection.inputs)
        self._biases = register("bias", "expert" if stack else projection.split) if projection.bias else []
        self._axis, self._order = len(stack), None
        stored = projection.own_rows(host.tensor, ordered=False)
        self._sizes = [
            outputs * len(stored) // sum(projection.parts.values()) for outputs in projection.parts.values()
        ]
        self._regroup = _Regroup(host, projection) if projection.sections and host.tensor.size > 1 else None
        if projection.order is not None:
            self._order = torch.as_tensor(
                np.searchsorted(stored, projection.own_rows(host.tensor)), device=host.device
            )

    @contextmanager
    def matrix(self, *, accumulate: bool = True) -> Iterator[tuple[Tensor, Tensor | None]]:
        parts, fuse = [each() for each in self._weights], partial(self._fuse, self._weights)
        if accumulate and (accumulator := self._host.accumulator_of(parts[0])):
            yield accumulator.take(id(self), parts, fuse, self._unfuse)
        elif len(parts) == 1 and self._order is None and not self._regroup:
            yield fuse(), None
        else:
            with self._host.unsaved(fuse) as weight:  # a saved copy would outlive FSDP's resharding
                yield weight, None

    def bias(self) -> Tensor:
        return self._fuse(self._biases)

    def _fuse(self, getters: list[Getter]) -> Tensor:
        parts = [self._host.local(each()) for each in getters]
        whole = torch.cat(parts, self._axis) if parts[1:] else parts[0]
        whole = self._regroup(whole) if self._regroup else whole
        return whole if self._order is None else whole.index_select(0, self._order)

    def _unfuse(self, total: Tensor) -> Sequence[Tensor]:
        if self._order is not None:
            total = total.new_zeros(sum(self._sizes), total.size(1)).index_copy_(0, self._order, total)
        return total.split(self._sizes, self._axis)
