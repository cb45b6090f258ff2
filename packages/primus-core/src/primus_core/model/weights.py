"""Sources of weights: the portable initialiser, and safetensors files."""

import hashlib
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from primus_core.errors import ConfigError
from primus_core.files import shown
from primus_core.model.description import Model
from primus_core.model.tensors import OUTPUT, tensor_shapes

# From a tensor's name to its value, one at a time, so that no whole model need fit in memory.
type Weights = Callable[[str], NDArray[Any]]

_SHARD_BYTES = 4 * 2**30
_INDEX = "model.safetensors.index.json"


def portable_weights(model: Model, seed: int) -> Weights:
    """Norms are one, biases zero, and the rest normal, each drawn from the seed and its own name."""
    shapes = tensor_shapes(model)

    def draw(name: str) -> NDArray[np.float32]:
        if name.endswith("bias"):
            return np.zeros(shapes[name], np.float32)
        if name.endswith("norm.weight"):
            return np.ones(shapes[name], np.float32)
        key = int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:16], "little")
        values = np.random.Generator(np.random.PCG64(key)).standard_normal(shapes[name], dtype=np.float32)
        values *= np.float32(model.init_std)
        return values

    return draw


def stored_weights(folder: Path, model: Model) -> Weights:
    """The safetensors in a Hugging Face folder. Raises ConfigError unless they fit the model."""
    homes: dict[str, Path] = {}
    found: dict[str, tuple[int, ...]] = {}
    for path in _shards(folder):
        try:
            with safe_open(path, "np") as shard:
                for name in shard.keys():  # noqa: SIM118
                    homes[name], found[name] = path, tuple(shard.get_slice(name).get_shape())
        except (SafetensorError, OSError) as error:
            raise ConfigError(f"{shown(path)}: cannot read this safetensors file: {error}") from error
    for name, shape in tensor_shapes(model).items():
        if name not in found:
            hint = " Is model.tie_embeddings right?" if name == OUTPUT else ""
            raise ConfigError(f"{shown(folder)}: the weights lack {name}.{hint}")
        if found[name] != shape:
            raise ConfigError(
                f"{shown(folder)}: {name} has the shape {found[name]}, and the model needs {shape}"
            )

    def read(name: str) -> NDArray[Any]:
        with safe_open(homes[name], "np") as shard:
            return np.asarray(shard.get_tensor(name))

    return read


def write_weights(folder: Path, model: Model, weights: Weights) -> str:
    """Write safetensors shards with their index, and return the name of the weights' type."""
    shapes = tensor_shapes(model)
    dtype = weights(next(name for name in shapes if name.endswith("norm.weight"))).dtype
    shards: list[list[str]] = [[]]
    filled = total = 0
    for name, shape in shapes.items():
        size = math.prod(shape) * dtype.itemsize
        if filled and filled + size > _SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled, total = filled + size, total + size
    homes = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else "model.safetensors"
        tensors = {name: np.ascontiguousarray(weights(name)) for name in names}
        save_file(tensors, folder / file, metadata={"format": "pt"})
        homes |= dict.fromkeys(names, file)
    if shards[1:]:
        (folder / _INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": homes}))
    return str(dtype.name)


def _shards(folder: Path) -> list[Path]:
    if (folder / _INDEX).exists():
        names = json.loads((folder / _INDEX).read_text())["weight_map"].values()
        return [folder / name for name in sorted(set(names))]
    if not (folder / "model.safetensors").exists():
        raise ConfigError(f"{shown(folder)} has no model.safetensors. Pickled weights (.bin) are not read.")
    return [folder / "model.safetensors"]
