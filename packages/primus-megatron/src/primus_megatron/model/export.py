"""Reading the weights of a checkpoint, a tensor at a time."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from primus_core.backend import Checkpoint, Model
from primus_core.pytorch import tensor_reader
from primus_core.training import Weights, tensor_shapes
from primus_megatron.model.names import recipes


def checkpoint_weights(checkpoint: Checkpoint, model: Model) -> Weights:
    stored = tensor_reader(checkpoint.path)
    known, shapes = recipes(model), tensor_shapes(model)
    keys: dict[str, list[str]] = {}
    for key, recipe in known.items():
        for name in recipe.rows:
            keys.setdefault(name, []).append(key)

    def read(name: str) -> NDArray[Any]:
        if name not in shapes:  # an adapter's tensors are kept under their own names
            return stored(name)
        tensor = np.empty(shapes[name], stored(keys[name][0]).dtype)
        for key in keys[name]:
            known[key].fill(name, tensor, stored(key))
        return tensor

    return read
