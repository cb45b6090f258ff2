"""Keeps the oracle's results on disk, under a hash of all that they depend on: inputs, code and libraries."""

import dataclasses
import hashlib
import json
from functools import cache
from importlib import metadata
from pathlib import Path

import numpy as np
import pydantic
import torch

from primus_core.files import cache_root, replacing


@cache
def _code():
    sources = [path.read_text() for path in sorted(Path(__file__).parent.glob("*.py"))]
    versions = [metadata.version(name) for name in ("torch", "transformers", "peft")]
    return hashlib.sha256(json.dumps([sources, versions]).encode()).hexdigest()


def _content(value):
    match value:
        case torch.nn.Module():
            return [value.config.to_dict() | {"_name_or_path": None}, value.state_dict()]
        case torch.Tensor():
            return value.numpy()
        case np.ndarray():
            return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
        case pydantic.BaseModel():
            return value.model_dump(mode="json")
        case _ if dataclasses.is_dataclass(value):
            return vars(value)
    raise TypeError(f"cannot key a replay by a {type(value).__name__}")


def cached(function, *arguments, also):
    """`function(*arguments)`. `also` is whatever else the result depends on."""
    key = json.dumps([_code(), function.__name__, arguments, also], default=_content)
    path = cache_root() / "replays" / hashlib.sha256(key.encode()).hexdigest()
    if not path.exists():
        result = function(*arguments)
        with replacing(path) as stream:
            torch.save(result, stream)
    return torch.load(path)
