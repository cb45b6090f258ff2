"""Reading the weights of a checkpoint, a tensor at a time, with no model, GPU or process group."""

import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from numpy.typing import NDArray

from primus_core.backend import Model
from primus_core.training import Weights, tensor_shapes
from primus_titan.model.names import titan_names


def checkpoint_weights(path: Path, model: Model) -> Weights:
    names, shapes = titan_names(model), tensor_shapes(model)
    entries: dict[str, Any] = dcp.FileSystemReader(path).read_metadata().state_dict_metadata

    def read(name: str) -> NDArray[Any]:
        state = {names[name]: torch.empty(entries[names[name]].size)}
        with warnings.catch_warnings(action="ignore"):  # it notes that there is no process group
            dcp.load(state, checkpoint_id=path, no_dist=True)
        return state[names[name]][: shapes[name][0]].numpy()  # without the vocabulary's padding

    return read
