"""A model in a Hugging Face folder: its config, and the tensors in its safetensors files."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from primus_core.errors import ConfigError
from primus_core.files import shown
from primus_core.model.description import Model
from primus_core.model.families import family_in
from primus_core.model.hub import fetch_json, weight_files
from primus_core.model.huggingface import described
from primus_core.model.storage import Place, place_of
from primus_core.model.tensors import EMBEDDING, OUTPUT, tensor_shapes


class StoredTensor(NamedTuple):
    file: Path
    key: str
    shape: tuple[int, ...]

    def read(self) -> NDArray[Any]:
        with _open_to_read(self.file) as shard:
            return np.asarray(shard.get_tensor(self.key))


def _open_to_read(file: Path) -> safe_open:
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, which takes over a second)

    return safe_open(file, "np")


def list_tensors(files: list[Path]) -> dict[str, StoredTensor]:
    """By key, without the name under which a multimodal model keeps its language model."""
    found = {}
    for file in files:
        try:
            with safe_open(file, "np") as shard:
                for key in shard.keys():  # noqa: SIM118
                    shape = tuple(shard.get_slice(key).get_shape())
                    found[key.replace("language_model.", "")] = StoredTensor(file, key, shape)
        except (SafetensorError, OSError) as error:
            raise ConfigError(f"{shown(file)}: cannot read this safetensors file: {error}") from error
    return found


class StoredModel:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = fetch_json(str(folder.absolute()), "config.json")
        self.family = family_in(self.config)
        self.entries = list_tensors(weight_files(folder))

    def places(self, model: Model) -> dict[str, Place]:
        """Where each of the model's tensors is. Raises ConfigError unless they fit it."""
        places = {}
        for name, shape in tensor_shapes(model).items():
            place = places[name] = self._place(name)
            if name == EMBEDDING and model.tie_embeddings and place.stored not in self.entries:
                place = places[name] = self._place(OUTPUT) if OUTPUT in self.entries else place
            if place.stored not in self.entries:
                hint = " Is model.tie_embeddings right?" if name == OUTPUT else ""
                raise ConfigError(f"{shown(self.folder)}: the weights lack {place.stored}.{hint}")
            has = self.entries[place.stored].shape
            needs = place.stack_shape(shape, model.moe.experts if model.moe else 0)
            grows = name in (EMBEDDING, OUTPUT) and has[1:] == needs[1:] and has < needs
            if has != needs and not grows:
                raise ConfigError(
                    f"{shown(self.folder)}: {place.stored} has the shape {has}, and the model needs {needs}"
                )
        return places

    def read(self, place: Place) -> NDArray[Any]:
        entry = self.entries[place.stored]
        if place.expert is None:
            return entry.read()
        with _open_to_read(entry.file) as shard:
            return place.view(shard.get_slice(entry.key)[place.expert : place.expert + 1][0])

    def has_own_head(self) -> bool:
        """transformers uses an output layer that differs from the embedding, whatever the config says."""
        embedding, head = (self.entries.get(self._place(name).stored) for name in (EMBEDDING, OUTPUT))
        return bool(embedding and head and not np.array_equal(embedding.read(), head.read()))

    def others(self, model: Model) -> list[StoredTensor]:
        """The tensors outside the language model, such as a vision tower and multi-token prediction layers."""
        own = described(self.config)
        inside = {self._place(name).stored for name in (*tensor_shapes(own), OUTPUT)}
        # DeepSeek numbers its prediction layer after the last, and older files hold the rotary frequencies.
        return [
            entry
            for name, entry in self.entries.items()
            if name not in inside
            and not (name.startswith("model.layers.") and model.num_layers != own.num_layers)
            and not (name.startswith("model.layers.") and name.endswith("rotary_emb.inv_freq"))
        ]

    def _place(self, name: str) -> Place:
        stacked = place_of(name, self.family, stacked=True)
        return stacked if stacked.stored in self.entries else place_of(name, self.family)
