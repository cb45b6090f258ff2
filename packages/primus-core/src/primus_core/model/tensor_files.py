"""The tensors in safetensors files, each read when it is asked for."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from primus_core.errors import ConfigError
from primus_core.files import shown

FP8 = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_TYPES = FP8 | {"F8_E8M0": "float8_e8m0fnu", "BF16": "bfloat16", "BOOL": "bool", "C64": "complex64"}
_TYPES |= {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("float", "int", "uint")
    for bits in (8, 16, 32, 64)
}


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str
    """As safetensors spells it."""
    offset: int

    def read(self, expert: int | None = None) -> NDArray[Any]:
        """The whole, or one slice of its first axis. safetensors' own reader has no FP8 for NumPy."""
        import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16 and FP8, which takes over a second)

        if self.dtype not in _TYPES:
            raise ConfigError(
                f"{shown(self.file)}: {self.key} has the type {self.dtype}, which Primus cannot read"
            )
        values = np.empty(self.shape if expert is None else self.shape[1:], _TYPES[self.dtype])
        with self.file.open("rb") as file:
            file.seek(self.offset + (expert or 0) * values.nbytes)
            if file.readinto(values.reshape(-1).view(np.uint8).data) != values.nbytes:
                raise ConfigError(f"{shown(self.file)} was cut short while {self.key} was being read")
        return values


def list_tensors(files: list[Path]) -> dict[str, StoredTensor]:
    """By key, without the name under which a multimodal model keeps its language model."""
    found = {}
    for file in files:
        try:
            with safe_open(file, "np"), Path(file).open("rb") as stream:  # the first checks the header
                header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
                start = stream.tell()
        except (SafetensorError, OSError) as error:
            raise ConfigError(f"{shown(file)}: cannot read this safetensors file: {error}") from error
        for key in sorted(header.keys() - {"__metadata__"}):
            shape, dtype, offsets = (header[key][name] for name in ("shape", "dtype", "data_offsets"))
            entry = StoredTensor(Path(file), key, tuple(shape), dtype, start + offsets[0])
            found[key.replace("language_model.", "")] = entry
    return found
