"""Giving the stages their first weights."""

from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._random import manual_seed
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from primus_core.backend import Model
from primus_core.training import Run, Weights
from primus_titan.model.decoder import Decoder
from primus_titan.model.names import Place, places, plain_name
from primus_titan.model.shards import local

# From TorchTitan's name for a tensor, and a range on each axis, to that part of it.
type Parts = Callable[[str, tuple[slice, ...]], Tensor]


def fill_first_weights(stages: list[Decoder], run: Run) -> None:
    if run.plan.resume:
        return
    if weights := run.first_weights():
        _fill(stages, _from_hugging_face(weights, run.experiment.model))
    elif run.plan.machine.device == "cpu":
        # DTensor keeps the ranks' random numbers apart only on a GPU. Here every shard would be the same.
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(run.experiment.train.seed)
            whole = Decoder(stages[0].model_args, run.experiment.model)
            whole.draw_weights()
        state = whole.state_dict()
        _fill(stages, lambda key, spans: state[key][spans])
    else:
        # TorchTitan seeds DTensor only where a stage has several ranks. Unseeded, it would copy rank 0's state.
        manual_seed(torch.initial_seed(), cast(DTensor, next(stages[0].parameters())).device_mesh)
        for stage in stages:
            stage.draw_weights()


def _from_hugging_face(weights: Weights, model: Model) -> Parts:
    names = {place: name for name, place in places(model).items()}

    def part(key: str, spans: tuple[slice, ...]) -> Tensor:
        if Place(key) in names:
            values = weights(names[Place(key)])[spans]
        else:
            experts = range(spans[0].start, spans[0].stop)
            values = np.stack([weights(names[Place(key, expert)])[spans[1:]] for expert in experts])
        return torch.from_numpy(values.astype(np.float32))

    return part


@torch.no_grad()
def _fill(stages: list[Decoder], parts: Parts) -> None:
    for name, tensor in (each for stage in stages for each in stage.state_dict().items()):
        own, offset = local(tensor), (0,) * tensor.ndim
        if not own.numel():
            continue
        if isinstance(tensor, DTensor):
            _, offset = compute_local_shape_and_global_offset(
                tensor.shape, tensor.device_mesh, tensor.placements
            )
        spans = tuple(slice(start, start + size) for start, size in zip(offset, own.shape, strict=True))
        part = parts(plain_name(name), spans)
        own[: len(part)] = part
        own[len(part) :] = 0  # the vocabulary's padding
