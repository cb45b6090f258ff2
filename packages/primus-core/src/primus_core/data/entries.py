"""The files that the entries of `data.files`, `data.eval_files` and `eval.sets` name, and what to read from them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from primus_core.config.data import FilesEntry
from primus_core.config.experiment import Experiment
from primus_core.data.columns import left_out_by
from primus_core.data.datasets import dataset_files
from primus_core.data.folders import matches, passed_over, remote_matches, walk
from primus_core.data.records import FORMATS, format_of
from primus_core.data.remote import RemoteFile, export_storage_variables
from primus_core.data.token_files import missing_half
from primus_core.errors import suggest
from primus_core.files import is_url, shown

_NAMED = 8  # files in one note


@dataclass
class Entry:
    name: str
    paths: list[Path]
    """A pair of token files is given by its `.idx`."""
    weight: float | None = None
    text_field: str = "text"
    fields: dict[str, Any] = field(default_factory=dict)
    root: Path | None = None
    """The folder that was searched, unless the entry names its file."""
    passed_over: dict[Path, str] = field(default_factory=dict)
    """With the reason for each."""
    remote: dict[Path, RemoteFile] = field(default_factory=dict)
    """For an entry that is a URL, the file that each of its paths stands for."""
    key: str = "data.files"
    """The key that names it."""

    @property
    def eval_set(self) -> str | None:
        return self.key.removeprefix("eval.sets.") if self.key.startswith("eval.") else None

    @property
    def texts(self) -> tuple[Path, ...]:
        return tuple(path for path in self.paths if path.suffix != ".idx")

    @property
    def token_prefixes(self) -> list[str]:
        indices = (path for path in self.paths if path.suffix == ".idx")
        return [
            (self.remote[path].url if self.remote else str(path)).removesuffix(".idx") for path in indices
        ]

    def pass_over(self, reasons: dict[Path, str]) -> None:
        self.paths = [path for path in self.paths if path not in reasons]
        self.passed_over |= reasons

    def notes(self) -> list[str]:
        taken = [f"{self.name}: took {self._names(self.paths)}"] if self.root and self.paths else []
        by_reason: dict[str, list[Path]] = {}
        for path, reason in self.passed_over.items():
            by_reason.setdefault(reason, []).append(path)
        return taken + [
            f"{self.name}: passed over {self._names(paths)} ({reason})" for reason, paths in by_reason.items()
        ]

    def _names(self, paths: list[Path]) -> str:
        names = ", ".join(str(path.relative_to(self.root or path.parent)) for path in paths[:_NAMED])
        return names + (f" and {len(paths) - _NAMED:,} more" if len(paths) > _NAMED else "")


def list_entries(experiment: Experiment, key: str, *, urls: bool = True) -> list[Entry]:
    """Those of `data.files`, `data.eval_files` or `eval.sets.NAME`. Without `urls`, only the local ones."""
    data = experiment.data
    if data.dataset and key == "data.files":
        evaluated = [path for entry in list_eval_entries(experiment) for path in entry.paths]
        paths = dataset_files(experiment, evaluated)
        return [Entry(shown(data.dataset), paths, None, data.text_field, data.fields)]
    return [_find(experiment, key, each) for each in experiment.entries(key) if urls or not is_url(each.path)]


def list_eval_entries(experiment: Experiment) -> list[Entry]:
    return [entry for key in experiment.eval_keys for entry in list_entries(experiment, key)]


def _find(experiment: Experiment, key: str, given: FilesEntry) -> Entry:
    data, path, chat = experiment.data, Path(given.path), experiment.objective.conversations
    root: Path | None = None
    remote: dict[Path, RemoteFile] = {}
    if is_url(given.path):
        export_storage_variables(experiment.env)
        root, found, remote = remote_matches(given.path)
    elif path.is_dir():
        root, found = path, list(walk(path, set()))
    elif path.is_file():
        found = [path]
    elif Path(f"{path}.idx").is_file():
        found = [Path(f"{path}.idx")]
    else:
        root, found = matches(path)
    # A folder's other binary files are passed over, and a glob's must be token files.
    pairs = {
        each
        for each in found
        if each.suffix == ".bin"
        and (root != path or (index := each.with_suffix(".idx")) in remote or index.exists())
    }
    if remote and (lone := [each for each in sorted(pairs) if each.with_suffix(".idx") not in remote]):
        raise missing_half(str(lone[0].with_suffix(".idx")))
    found = sorted({each.with_suffix(".idx") if each in pairs else each for each in found})
    fields = data.fields
    if given.fields is not None:
        fields = given.fields | {"metadata": sorted(left_out_by(given.fields) | left_out_by(data.fields))}
    entry = Entry(
        shown(path),
        found,
        given.weight,
        given.text_field or data.text_field,
        fields,
        root,
        remote=remote,
        key=key,
    )
    if root:
        entry.pass_over(
            passed_over(root, found, folder=root == path, conversations=chat, train=key == "data.files")
        )
    if not entry.paths:
        near = [each.name for each in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = (
            "".join(f" {note}." for note in entry.notes())
            if path.exists() or remote
            else suggest(path.name, near)
        )
        raise experiment.error(f"no data file matches {entry.name}.{hint}", key, f"{key}.path")
    for each in entry.paths:
        if not format_of(each):
            raise experiment.error(f"cannot tell the format of {shown(each)}. Expected {FORMATS}.", key)
        if chat and format_of(each) in ("text", "tokens"):
            problem = f"{experiment.train.task} reads records from JSONL, JSON, CSV, Parquet or Arrow."
            raise experiment.error(f"{shown(each)} has no conversations. {problem}", key)
    return entry
