"""A model in a Hugging Face folder: its config, and the tensors in its safetensors files."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from primus_core.errors import ConfigError
from primus_core.files import shown
from primus_core.model.description import Model
from primus_core.model.families import family_in
from primus_core.model.hub import fetch_json, weight_files
from primus_core.model.huggingface import described
from primus_core.model.quantized import dequantized
from primus_core.model.storage import Place, fused_rows, place_of
from primus_core.model.tensor_files import StoredTensor, list_tensors
from primus_core.model.tensors import BY_TOKEN, EMBEDDING, OUTPUT, tensor_shapes

TOWER = "model.visual."


class StoredModel:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = fetch_json(str(folder.absolute()), "config.json")
        self.family = family_in(self.config)
        self.entries = dequantized(list_tensors(weight_files(folder)), self.config)

    def places(self, model: Model) -> dict[str, Place]:
        """Where each of the model's tensors is. Raises ConfigError unless they fit it."""
        places = {}
        for name, shape in tensor_shapes(model).items():
            place = places[name] = self._place(name, model)
            if name == EMBEDDING and model.tie_embeddings and place.stored not in self.entries:
                place = places[name] = self._place(OUTPUT, model) if OUTPUT in self.entries else place
            if place.stored not in self.entries:
                hint = " Is model.tie_embeddings right?" if name == OUTPUT else ""
                raise ConfigError(f"{shown(self.folder)}: the weights lack {place.stored}.{hint}")
            if (entry := self.entries[place.stored]).dtype[0] in "IU":
                raise ConfigError(
                    f"{shown(entry.file)}: {entry.key} holds integers, and training needs floats"
                )
            has = entry.shape
            needs = place.stack_shape(shape, model.moe.experts if model.moe else 0)
            if has != needs and place.expert is not None and self.family.stacks_either_way:
                places[name], needs = replace(place, transposed=True), (needs[0], *needs[:0:-1])
            if has != needs and has == self.family.stored_shape(name, shape):
                places[name], needs = replace(place, shape=shape), has
            grows = name in BY_TOKEN and has[1:] == needs[1:] and has < needs
            if has != needs and not grows:
                raise ConfigError(
                    f"{shown(self.folder)}: {place.stored} has the shape {has}, and the model needs {needs}"
                )
        return places

    def read(self, place: Place) -> NDArray[Any]:
        entry = self.entries[place.stored]
        if place.expert is not None:
            return place.view(entry.read(place.expert))
        if place.fused:
            return entry.read()[fused_rows(*place.fused)]
        return entry.read().reshape(place.shape or entry.shape)

    def has_own_head(self) -> bool:
        """transformers uses an output layer that differs from the embedding, whatever the config says."""
        embedding, head = (self.entries.get(self.family.stored_name(name)) for name in (EMBEDDING, OUTPUT))
        return bool(embedding and head and not np.array_equal(embedding.read(), head.read()))

    def others(self, model: Model) -> list[StoredTensor]:
        """The tensors outside the language model, such as a vision tower and multi-token prediction layers."""
        own = described(self.config)
        inside = {self._place(name, own).stored for name in (*tensor_shapes(own), OUTPUT)}
        layers = self.family.stored_name("model.layers.")
        # DeepSeek numbers its prediction layer after the last, and older files hold the rotary frequencies.
        return [
            entry
            for name, entry in self.entries.items()
            if name not in inside
            and not (name.startswith(layers) and model.num_layers != own.num_layers)
            and not (name.startswith(layers) and name.endswith("rotary_emb.inv_freq"))
        ]

    def _place(self, name: str, model: Model) -> Place:
        usual, stacked = (place_of(name, self.family, model, stacked=each) for each in (False, True))
        others = (replace(usual, stored=each) for each in self.family.other_spellings(usual.stored))
        return next((each for each in (stacked, usual, *others) if each.stored in self.entries), usual)
