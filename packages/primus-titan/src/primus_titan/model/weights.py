"""Giving the stages their initial weights."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from primus_core.backend import Model
from primus_core.training import Run, Weights, teacher_settings, tensor_shapes
from primus_kernels.layers.frozen import Teacher
from primus_kernels.layers.frozen_weights import as_tensor, load_frozen
from primus_kernels.layers.vision import PREFIX
from primus_titan.model.names import StoredKey, stored_key, stored_tensors

# From a tensor's key and a range on each axis, to that part of it.
type Parts = Callable[[str, tuple[slice, ...]], Tensor]

# TorchTitan draws these narrower with depth.
_SCALED_BY_DEPTH = (
    "wo.weight",
    "w2.weight",
    "w3.weight",
    "w2",
    "w3",
    "router.gate.weight",
    "out_proj.weight",
)


@torch.no_grad()
def fill_initial_weights(stages: list[Any], run: Run) -> None:
    model, lora, weights = run.experiment.model, run.experiment.lora, run.initial_weights()
    if run.experiment.distill and (last := stages[-1]).last:
        last.host.loss_options["teacher"] = Teacher(last.host, **teacher_settings(run))
    if not weights and run.plan.resume:
        return
    if weights:
        load_frozen(nn.ModuleList(stages), weights)
    shapes = lora.shapes(model) if lora else {}
    tower = stages[0].vision_tower if run.experiment.train.vision_tower else None
    of_tower = _by_name(tower.initial, tower.trained) if tower else None
    base, adapter = _by_name(weights or run.portable_weights(), tensor_shapes(model)), None
    if lora:
        adapter = _by_name(run.initial_adapter(), shapes)
    adapter_keys = {stored_key(name).key for name in shapes}
    for key, own, spans in _shards(stages):
        if of_tower and key.startswith(PREFIX):
            own[:] = of_tower(key, spans)
        elif weights or own.ndim == 1 or key.endswith(("bias", "conv1d.weight")):
            part = (adapter if adapter and key in adapter_keys else base)(key, spans)
            own[: len(part)] = part
            own[len(part) :] = 0  # the vocabulary's padding
        else:
            # Seeded by where the shard lies, so that replicas agree and neighbours differ.
            seed = zlib.crc32(repr((run.experiment.train.seed, key, spans)).encode())
            _draw(own, key, model, torch.Generator(own.device).manual_seed(seed))


def _draw(own: Tensor, key: str, model: Model, generator: torch.Generator) -> None:
    """TorchTitan's scheme, with `model.init_std` in the place of its 0.02."""
    if key == "output.weight":
        std = model.hidden_size**-0.5
        nn.init.trunc_normal_(own, 0, std, -3 * std, 3 * std, generator)
    elif key == "tok_embeddings.weight":  # drawn at 1, a tied one would make each token predict itself
        own.normal_(0, model.init_std if model.tie_embeddings else 1, generator=generator)
    else:
        depth = 2 * (int(key.split(".")[1]) + 1) if key.endswith(_SCALED_BY_DEPTH) else 1
        own.normal_(0, model.init_std / depth**0.5, generator=generator)


def _by_name(weights: Weights, names: Iterable[str]) -> Parts:
    stored = {stored_key(name): name for name in names}

    def part(key: str, spans: tuple[slice, ...]) -> Tensor:
        if StoredKey(key) in stored:
            values = weights(stored[StoredKey(key)])[spans]
        else:
            experts = range(spans[0].start, spans[0].stop)
            values = np.stack([weights(stored[StoredKey(key, expert)])[spans[1:]] for expert in experts])
        return as_tensor(values)

    return part


def _shards(stages: list[nn.Module]) -> Iterator[tuple[str, Tensor, tuple[slice, ...]]]:
    for key, tensor in (each for stage in stages for each in stored_tensors([stage]).items()):
        own, offset = tensor, (0,) * tensor.ndim
        if isinstance(tensor, DTensor):
            own = tensor.to_local()
            _, offset = compute_local_shape_and_global_offset(
                tensor.shape, tensor.device_mesh, tensor.placements
            )
        if own.numel():
            yield (
                key,
                own,
                tuple(slice(start, start + size) for start, size in zip(offset, own.shape, strict=True)),
            )
