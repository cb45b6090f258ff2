"""Reading the weights of a checkpoint, a tensor at a time."""

from typing import Any

from numpy.typing import NDArray

from primus_core.backend import Checkpoint, Model
from primus_core.pytorch import tensor_reader
from primus_core.training import Weights, tensor_shapes
from primus_titan.model.names import stored_key


def checkpoint_weights(checkpoint: Checkpoint, model: Model) -> Weights:
    whole, shapes = tensor_reader(checkpoint.path), tensor_shapes(model)

    def read(name: str) -> NDArray[Any]:
        key, expert = stored_key(name)
        if name not in shapes:  # an adapter's
            return whole(key)
        # The slice leaves out the vocabulary's padding.
        values: NDArray[Any] = whole(key)[: shapes[name][0]] if expert is None else whole(key)[expert]
        return values

    return read
