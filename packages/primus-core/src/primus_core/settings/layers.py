"""The layers that an experiment is merged from: its files and its command line."""

import os
from collections.abc import Sequence
from pathlib import Path

from primus_core.errors import ConfigError
from primus_core.files import shown
from primus_core.settings.reader import read_argument, read_file
from primus_core.settings.setting import Layer

MAX_FILES = 256


def absolute(path: str | Path, folder: Path) -> Path:
    return Path(os.path.normpath(folder / os.path.expanduser(path)))  # noqa: PTH111


def file_layers(path: Path, chain: tuple[Path, ...] = ()) -> list[Layer]:
    """The file after everything that it extends, weakest first."""
    layer = read_file(path)
    extends = layer.pop("extends", None)
    if extends is None or extends.value is None:
        return [layer]
    chain = (*chain, path.resolve())
    layers: list[Layer] = []
    for name in extends.value if isinstance(extends.value, list) else [extends.value]:
        if not isinstance(name, str):
            raise extends.error("expected a path or a list of paths")
        base = absolute(name, path.parent)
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
