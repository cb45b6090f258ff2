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
from primus_core.model.hub import fetch_json, fetch_weights
from primus_core.model.huggingface import family_in, to_config
from primus_core.model.storage import Place, place_of
from primus_core.model.tensors import FINAL_NORM, OUTPUT, tensor_shapes

# From a tensor's name to its value, one at a time, so that no whole model need fit in memory.
type Weights = Callable[[str], NDArray[Any]]

_SHARD_BYTES = 4 * 2**30
_INDEX = "model.safetensors.index.json"


def portable_weights(model: Model, seed: int) -> Weights:
    """Each tensor comes from the seed and its own name alone."""
    shapes = tensor_shapes(model)

    def draw(name: str) -> NDArray[np.float32]:
        shape = shapes[name]
        if len(shape) == 1:
            return np.broadcast_to(_first_vector(model, name, shape[0]), shape).astype(np.float32)
        values = generator_for(seed, name).standard_normal(shape, dtype=np.float32)
        values *= np.float32((3 * shape[-1]) ** -0.5 if "conv1d" in name else model.init_std)
        return values

    return draw


def generator_for(seed: int, name: str) -> np.random.Generator:
    key = int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:16], "little")
    return np.random.Generator(np.random.PCG64(key))


def base_weights(model: Model, seed: int) -> Weights | None:
    """What a run starts from. None when that is left to the engine's own initialiser."""
    if model.from_:
        return stored_weights(fetch_weights(model.from_), model)
    return portable_weights(model, seed) if model.init == "portable" else None


def _first_vector(model: Model, name: str, size: int) -> Any:
    # The heads of a recurrence start with a spread of decay rates and step sizes.
    if name.endswith("A_log"):
        return np.log(np.linspace(1, 16, size))
    if name.endswith("dt_bias"):
        return np.log(np.expm1(np.geomspace(1e-3, 0.1, size)))
    if name.endswith(("mixer.D", "mixer.norm.weight", "linear_attn.norm.weight")):
        return 1.0
    return float(name.endswith("norm.weight") and not model.zero_centered_norms)


def stored_weights(folder: Path, model: Model) -> Weights:
    """The safetensors in a Hugging Face folder. Raises ConfigError unless they fit the model."""
    family = family_in(fetch_json(str(folder.absolute()), "config.json"))
    found: dict[str, tuple[Path, str, tuple[int, ...]]] = {}
    for path in _shards(folder):
        try:
            with safe_open(path, "np") as shard:
                for key in shard.keys():  # noqa: SIM118
                    # A model that also reads images keeps its language model under this name.
                    found[key.replace("language_model.", "")] = (
                        path,
                        key,
                        tuple(shard.get_slice(key).get_shape()),
                    )
        except (SafetensorError, OSError) as error:
            raise ConfigError(f"{shown(path)}: cannot read this safetensors file: {error}") from error
    places: dict[str, Place] = {}
    for name, shape in tensor_shapes(model).items():
        usual, stacked = place_of(name, family), place_of(name, family, stacked=True)
        place = places[name] = stacked if stacked.stored in found else usual
        if place.stored not in found:
            hint = " Is model.tie_embeddings right?" if name == OUTPUT else ""
            raise ConfigError(f"{shown(folder)}: the weights lack {place.stored}.{hint}")
        has, needs = found[place.stored][2], place.stack_shape(shape, model.moe.experts if model.moe else 0)
        if has != needs:
            raise ConfigError(
                f"{shown(folder)}: {place.stored} has the shape {has}, and the model needs {needs}"
            )

    def read(name: str) -> NDArray[Any]:
        place = places[name]
        path, key, _ = found[place.stored]
        with safe_open(path, "np") as shard:
            if place.expert is None:
                return np.asarray(shard.get_tensor(key))
            return place.view(shard.get_slice(key)[place.expert : place.expert + 1][0])

    return read


def write_weights(folder: Path, model: Model, weights: Weights) -> str:
    """Write safetensors shards with their index, and return the name of the weights' type."""
    family, dtype = family_in(to_config(model)), weights(FINAL_NORM).dtype
    shapes: dict[str, tuple[int, ...]] = {}
    parts: dict[str, dict[str, Place]] = {}
    for name, shape in tensor_shapes(model).items():
        place = place_of(name, family)
        shapes[place.stored] = place.stack_shape(shape, model.moe.experts if model.moe else 0)
        parts.setdefault(place.stored, {})[name] = place

    def assemble(stored: str) -> NDArray[Any]:
        whole = np.empty(shapes[stored], dtype)
        for name, place in parts[stored].items():
            if place.expert is None:
                return np.ascontiguousarray(weights(name))
            place.view(whole[place.expert])[:] = weights(name)
        return whole

    sizes = {stored: math.prod(shape) * dtype.itemsize for stored, shape in shapes.items()}
    shards = _fill_shards(sizes)
    homes: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else "model.safetensors"
        save_file({stored: assemble(stored) for stored in names}, folder / file, metadata={"format": "pt"})
        homes |= dict.fromkeys(names, file)
    if shards[1:]:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": homes}
        (folder / _INDEX).write_text(json.dumps(index))
    return str(dtype.name)


def _fill_shards(sizes: dict[str, int]) -> list[list[str]]:
    shards: list[list[str]] = [[]]
    filled = 0
    for name, size in sizes.items():
        if filled and filled + size > _SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += size
    return shards


def _shards(folder: Path) -> list[Path]:
    if (folder / _INDEX).exists():
        names = json.loads((folder / _INDEX).read_text())["weight_map"].values()
        return [folder / name for name in sorted(set(names))]
    if not (folder / "model.safetensors").exists():
        raise ConfigError(f"{shown(folder)} has no model.safetensors. Pickled weights (.bin) are not read.")
    return [folder / "model.safetensors"]
