"""Keeping a checkpoint from running code.

PyTorch indexes a checkpoint with a pickle, and loads it with no restriction. So it is first read here, with an
inert stand-in for each class that belongs in it. The other pickles go through PyTorch's own restricted loader.
"""

import pickle
import re
from pathlib import Path

from primus_core.errors import ConfigError
from primus_core.files import shown

_EXPECTED = re.compile(
    r"pathlib(\._local)?:(Pure)?PosixPath"
    r"|torch:(Size|bool|u?int\d+|b?float\d+(_e\w+)?)"
    r"|torch\.serialization:_get_layout"
    r"|torch\.distributed\.checkpoint\.filesystem:_StorageInfo"
    r"|torch\.distributed\.checkpoint\.metadata:"
    r"(Metadata|MetadataIndex|StorageMeta|TensorProperties|(Tensor|Chunk|Bytes)StorageMetadata|_MEM_FORMAT_ENCODING)"
    r"|torch\.distributed\.checkpoint\.planner:(SavePlan|WriteItem|WriteItemType|TensorWriteData)"
)


class _Inert:
    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


class _Inspector(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Inert]:
        if not _EXPECTED.fullmatch(f"{module}:{name}"):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which no checkpoint needs")
        return _Inert


def check_index(checkpoint: Path) -> None:
    index = checkpoint / ".metadata"
    if not index.exists():
        return
    try:
        with index.open("rb") as stream:
            _Inspector(stream).load()
    except Exception as error:  # a damaged pickle can raise anything
        raise ConfigError(f"{shown(index)} is damaged or unsafe, and was not loaded: {error}") from error
