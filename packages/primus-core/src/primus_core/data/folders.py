"""Which of the files in a folder, or matched by a glob, are the data."""

import glob
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from primus_core.data.records import format_of
from primus_core.data.remote import RemoteFile, list_files
from primus_core.errors import ConfigError
from primus_core.files import shown

_CARD = re.compile(r"(readme|licen[cs]e|notice|citation|changelog|dataset_?card)([._-].*)?", re.IGNORECASE)
_INDEXES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_HELD_OUT = {"test", "testing", "validation", "valid", "val", "dev", "eval", "evaluation"}
_TRAINED = {"train", "training"}


def walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """The files below a folder, through links. A hidden folder is given as itself."""
    seen.add(folder.resolve())
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise ConfigError(f"{shown(folder)}: cannot read this folder: {error.strerror}") from error
    for path in paths:
        if not path.is_dir() or _is_hidden(path):
            yield path
        elif path.resolve() not in seen:
            yield from walk(path, seen)


def matches(pattern: Path) -> tuple[Path, list[Path]]:
    """A glob's folder and files. Brackets in the names of folders that exist are no part of the pattern."""
    root = next(folder for folder in pattern.parents if folder.is_dir())
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return root, sorted(root / name for name in names if not (root / name).is_dir())


def remote_matches(url: str) -> tuple[Path | None, list[Path], dict[Path, RemoteFile]]:
    """As `matches`, for a URL of any kind, and then the file that each path stands for. One file has no folder."""
    path, listed = Path(url), list_files(url)
    if not listed and not glob.has_magic(url):
        path, listed = Path(url + ".idx"), list_files(url + ".idx")
    remote = {Path(each.url): each for each in listed}
    if len(remote) < len(listed):
        raise ConfigError(f"{url} holds files whose names differ only in their slashes. Rename them.")
    found = list(remote)
    if url.endswith(".bin"):
        remote |= {Path(each.url): each for each in list_files(url.removesuffix(".bin") + ".idx")}
    if found == [path]:
        return None, found, remote
    # The Hub writes a branch's name in its own way, so the folder is taken from the names that it gave.
    depth = len(list(itertools.takewhile(lambda part: not glob.has_magic(part), path.parts)))
    root = Path(*(found[0] if found else path).parts[:depth])

    def visible(file: Path) -> Path:
        return next((each for each in reversed(file.parents[: -len(root.parts)]) if _is_hidden(each)), file)

    return root, sorted(set(map(visible, found))), remote


def passed_over(
    root: Path, paths: list[Path], *, folder: bool, conversations: bool, train: bool
) -> dict[Path, str]:
    """The reason for each file that is not data. `train` says whether the training split is wanted."""
    reasons: dict[Path, str] = {}
    saved = {path.parent for path in paths if path.name == "state.json"}
    records = any(format_of(path) not in ("text", None) and not _is_index(path, saved) for path in paths)
    originals: dict[str, Path] = {}
    for path in paths:
        card = _CARD.fullmatch(path.name) and format_of(path) in ("text", None)
        if _is_hidden(path):
            reasons[path] = "hidden"
        elif _is_index(path, saved) or (card and (records or (folder and path.parent == root))):
            reasons[path] = "about the data"
        elif not format_of(path) and (folder or records):
            reasons[path] = "not a format that Primus reads"
        elif conversations and records and format_of(path) in ("text", "tokens"):
            reasons[path] = "no conversations"
        elif originals.setdefault(os.path.realpath(path), path) != path:
            reasons[path] = "the same file by another name"
    splits = {path: _split(path.relative_to(root)) for path in paths if path not in reasons}
    if "train" not in splits.values():
        # Among plain texts, `blood-test.txt` and `dev/setup.md` are documents like any other.
        for path in splits:
            if format_of(path) == "text" and path.name.lower().partition(".")[0] not in _HELD_OUT:
                splits[path] = None
    other = [path for path, split in splits.items() if split == ("held out" if train else "train")]
    if len(other) < len(splits):  # or else that split is what was asked for
        reasons |= dict.fromkeys(other, "a test or validation split" if train else "the training split")
    return reasons


def _is_hidden(path: Path) -> bool:
    return path.name.startswith((".", "~$")) or path.name == "__MACOSX"


def _is_index(path: Path, saved: set[Path]) -> bool:
    """Whether `datasets` wrote it about the data: `Dataset.map` leaves its results beside a saved set."""
    cached = path.name.startswith("cache-") and (
        path.parent in saved or path.with_name("state.json").exists()
    )
    return path.name in _INDEXES or cached


def _split(path: Path) -> str | None:
    """The innermost name that speaks of a split decides."""
    for name in reversed(path.parts):
        words = set(re.findall(r"[a-z]+", name.lower()))
        if words & (_TRAINED | _HELD_OUT):
            return "train" if words & _TRAINED else "held out"
    return None
