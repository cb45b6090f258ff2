"""Presets: the shipped ones, and those that users keep beside their files."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from primus_core.errors import suggest
from primus_core.files import shown
from primus_core.settings.layers import absolute
from primus_core.settings.reader import read_file
from primus_core.settings.setting import Layer, Setting

SHIPPED = Path(__file__).parent.parent / "model" / "presets"


def preset_files(folder: Path) -> dict[str, Path]:
    """Presets by name, as seen from a folder. One in its `presets/` hides a shipped one."""
    own = sorted((folder / "presets").glob("*.yaml"))
    return _shipped() | {path.stem: path for path in own}


def preset_layers(named: Setting, chain: tuple[Path, ...] = ()) -> tuple[str, list[Layer]]:
    """A name for the preset that is valid from any folder, and its layers, weakest first."""
    path = _find(named, chain)
    layer = dict(_read_shipped(path)) if path.parent == SHIPPED else read_file(path)
    if not any(key.partition(".")[0] == "model" for key in layer):
        layer = {f"model.{key}": value for key, value in layer.items()}
    base = layer.pop("model.preset", None) or layer.pop("model", None)
    bases = preset_layers(base, (*chain, path))[1] if base and base.value is not None else []
    return path.stem if path.parent == SHIPPED else str(path), [*bases, layer]


@cache
def _read_shipped(path: Path) -> Layer:
    return {key: replace(value, where=f"preset {path.stem}") for key, value in read_file(path).items()}


@cache
def _shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}


def _find(named: Setting, chain: tuple[Path, ...]) -> Path:
    name = named.value
    if not isinstance(name, str):
        raise named.error(f"expected the name of a preset, got {name!r}")
    known = preset_files(named.folder)
    stem = name.removesuffix(".yaml")
    places = [
        *(path for each, path in known.items() if each == stem),
        # A user's preset may build on the shipped one of the same name.
        *(path for each, path in _shipped().items() if each.lower() == stem.lower()),
        absolute(name, named.folder),
        absolute(name + ".yaml", named.folder),
    ]
    found = [path for path in places if path.is_file()]
    if unseen := [path for path in found if path not in chain]:
        return unseen[0]
    if found:
        raise named.error("this is a cycle: " + " -> ".join(map(shown, (*chain, found[0]))))
    hint = " For a Hugging Face model, use model.from." if "/" in name else suggest(stem, known)
    raise named.error(f"there is no preset {name!r}.{hint} `primus models` lists them.")
