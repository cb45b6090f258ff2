"""Reading the weights of a checkpoint, a tensor at a time, with no model, GPU or process group."""

import warnings
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.state_dict_loader import load

from primus_core.backend import Checkpoint, Model
from primus_core.training import Weights, tensor_shapes
from primus_megatron.model.names import recipes


def checkpoint_weights(checkpoint: Checkpoint, model: Model) -> Weights:
    reader = FileSystemReader(checkpoint.path)
    with warnings.catch_warnings(action="ignore"):  # the metadata imports Megatron, which warns of Apex
        metadata = reader.read_metadata()
    reader.read_metadata = lambda *args, **kwargs: metadata  # type: ignore[method-assign]
    known, shapes = recipes(model), tensor_shapes(model)
    keys: dict[str, list[str]] = {}
    for key, recipe in known.items():
        for name in recipe.rows:
            keys.setdefault(name, []).append(key)

    @lru_cache(maxsize=4)
    def stored(key: str) -> NDArray[Any]:
        entry: Any = metadata.state_dict_metadata[key]
        tensor = torch.empty(entry.size, dtype=entry.properties.dtype)
        with warnings.catch_warnings(action="ignore"):  # it notes that there is no process group
            load({key: tensor}, storage_reader=reader, no_dist=True)
        return tensor.view(torch.uint8).numpy().view(str(tensor.dtype).removeprefix("torch."))

    def read(name: str) -> NDArray[Any]:
        if name not in shapes:  # an adapter's tensors are kept under their own names
            return stored(name)
        tensor = np.empty(shapes[name], stored(keys[name][0]).dtype)
        for key in keys[name]:
            known[key].fill(name, tensor, stored(key))
        return tensor

    return read
