"""The layers that an experiment is merged from: its files and its command line."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from primus_core.errors import ConfigError
from primus_core.files import shown
from primus_core.settings.reader import read_argument, read_file
from primus_core.settings.setting import Layer

MAX_FILES = 256


def absolute(path: str | Path, folder: Path) -> Path:
    return Path(os.path.normpath(folder / os.path.expanduser(path)))  # noqa: PTH111


def file_layers(path: Path, chain: tuple[Path, ...] = ()) -> list[Layer]:
    """The file after everything that it extends, weakest first."""
    return _extended(read_file(path), (*chain, path.resolve()))


def value_layers(values: Mapping[str, Any], where: str) -> list[Layer]:
    """As for a file in the working folder that holds these values."""
    try:
        text = json.dumps(values, default=_plain, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{where}: {error}") from error
    return _extended(read_argument("", text, where), ())


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy's numbers, as a sweep makes them
        return value.tolist()
    if not isinstance(value, os.PathLike):
        raise TypeError(f"expected text, numbers, paths, lists and dicts; got {value!r}")
    return os.fspath(value)


def _extended(layer: Layer, chain: tuple[Path, ...]) -> list[Layer]:
    extends = layer.pop("extends", None)
    if extends is None or extends.value is None:
        return [layer]
    layers: list[Layer] = []
    for name in extends.value if isinstance(extends.value, list) else [extends.value]:
        if not isinstance(name, str):
            raise extends.error("expected a path or a list of paths")
        base = absolute(name, extends.folder)
        if base.resolve() in chain:
            raise extends.error("this is a cycle: " + " -> ".join(map(shown, (*chain, base))))
        if not base.exists():
            raise extends.error(f"there is no file {shown(base)}")
        layers += file_layers(base, chain)
        if len(layers) > MAX_FILES:
            raise extends.error(f"this brings in more than {MAX_FILES} files")
    return [*layers, layer]


def override_layers(arguments: Sequence[str]) -> list[Layer]:
    """One layer for each `--key value`, `--key=value` or `key=value`, so that the last one wins.

    `--key` with no value means true.
    """
    layers = []
    rest = list(arguments)
    while rest:
        argument = rest.pop(0)
        flag, equals, text = argument.partition("=")
        if not flag.strip("-") or not (equals or flag.startswith("--")):
            raise ConfigError(
                f"command line: cannot place {argument!r}. Expected --key value, --key=value or key=value."
            )
        if not equals:
            text = rest.pop(0) if rest and not rest[0].startswith("--") else "true"
        layers.append(read_argument(flag.removeprefix("--"), text, "command line"))
    return layers
