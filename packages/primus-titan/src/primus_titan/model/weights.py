"""Giving the stages their first weights."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from primus_core.training import Run, Weights
from primus_titan.model.decoder import Decoder
from primus_titan.model.names import plain_name, titan_names


def fill_first_weights(parts: list[Decoder], run: Run) -> None:
    if run.plan.resume:
        return
    if weights := run.first_weights():
        _fill(parts, _from_hugging_face(weights, parts[0]))
    elif run.plan.machine.device == "cpu":
        # DTensor keeps the ranks' random numbers apart only on a GPU. Here every shard would be the same.
        torch.manual_seed(run.experiment.train.seed)
        whole = Decoder(parts[0].model_args, run.experiment.model)
        whole.draw_weights()
        _fill(parts, whole.get_parameter)
    else:
        for part in parts:
            part.draw_weights()


def _from_hugging_face(weights: Weights, part: Decoder) -> Callable[[str], Tensor]:
    sources = {titans: theirs for theirs, titans in titan_names(part.description).items()}
    return lambda name: torch.from_numpy(weights(sources[name]).astype(np.float32))


@torch.no_grad()
def _fill(parts: list[Decoder], whole: Callable[[str], Tensor]) -> None:
    named: list[tuple[str, Any]] = [each for part in parts for each in part.named_parameters()]
    for name, weight in named:
        shape, offset = compute_local_shape_and_global_offset(
            weight.shape, weight.device_mesh, weight.placements
        )
        spans = zip(offset, shape, strict=True)
        part = whole(plain_name(name))[tuple(slice(start, start + size) for start, size in spans)]
        weight.to_local()[: len(part)] = part
        weight.to_local()[len(part) :] = 0  # the vocabulary's padding
