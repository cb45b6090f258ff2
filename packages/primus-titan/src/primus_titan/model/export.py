"""Reading the weights of a checkpoint, a tensor at a time, with no model, GPU or process group."""

import warnings
from functools import lru_cache
from typing import Any

import torch
from numpy.typing import NDArray
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.state_dict_loader import load

from primus_core.backend import Checkpoint, Model
from primus_core.training import Weights, tensor_shapes
from primus_titan.model.names import stored_key


def checkpoint_weights(checkpoint: Checkpoint, model: Model) -> Weights:
    shapes = tensor_shapes(model)
    entries: dict[str, Any] = FileSystemReader(checkpoint.path).read_metadata().state_dict_metadata

    @lru_cache(maxsize=3)  # a layer's experts come one by one, out of three stacks
    def whole(key: str) -> NDArray[Any]:
        state = {key: torch.empty(entries[key].size)}
        with warnings.catch_warnings(action="ignore"):  # it notes that there is no process group
            load(state, checkpoint_id=checkpoint.path, no_dist=True)
        return state[key].numpy()

    def read(name: str) -> NDArray[Any]:
        key, expert = stored_key(name)
        if name not in shapes:  # an adapter's
            return whole(key)
        # The slice leaves out the vocabulary's padding.
        values: NDArray[Any] = whole(key)[: shapes[name][0]] if expert is None else whole(key)[expert]
        return values

    return read
