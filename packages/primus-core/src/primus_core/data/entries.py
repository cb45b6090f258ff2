"""The files that the entries of `data.files` name."""

import glob
from collections.abc import Sequence
from pathlib import Path

from primus_core.config.data import WeightedFiles
from primus_core.config.experiment import Experiment
from primus_core.data.datasets import dataset_files
from primus_core.data.records import format_of
from primus_core.errors import suggest
from primus_core.files import shown


def _find_files(experiment: Experiment, key: str, pattern: str) -> list[Path]:
    """The files that one entry names. A pair of token files is given by its `.idx`."""
    if Path(pattern).is_dir():
        found = [p for p in Path(pattern).rglob("*") if (format_of(p) or p.suffix == ".idx") and p.is_file()]
    elif Path(pattern).is_file():
        found = [Path(pattern)]
    elif Path(pattern + ".idx").is_file():
        found = [Path(pattern + ".idx")]
    else:
        found = [p for p in map(Path, glob.glob(pattern, recursive=True)) if p.is_file()]  # noqa: PTH207
    if not found:
        folder = Path(pattern).parent
        near = [path.name for path in folder.iterdir()] if folder.is_dir() else []
        hint = "" if Path(pattern).exists() else suggest(Path(pattern).name, near)
        raise experiment.error(f"no data file matches {shown(pattern)}.{hint}", key)
    found = sorted({path.with_suffix(".idx") if path.suffix == ".bin" else path for path in found})
    if unknown := [path for path in found if not format_of(path) and path.suffix != ".idx"]:
        raise experiment.error(
            f"cannot tell the format of {shown(unknown[0])}. Expected .txt, .md, .jsonl, .json, .csv or .tsv "
            "(each also as .gz), .parquet, .arrow, or Megatron's .bin and .idx.",
            key,
        )
    other = [path for path in found if format_of(path) in ("text", None)]
    if experiment.train.task != "sft" or not other:
        return found
    if Path(pattern).is_dir() and len(other) < len(found):  # such as the folder's README
        return [path for path in found if path not in other]
    raise experiment.error(
        f"{shown(other[0])} has no conversations. sft reads records from JSONL, JSON, CSV or Parquet.", key
    )


def list_entries(experiment: Experiment, key: str) -> list[tuple[str, list[Path], float | None]]:
    """The name, files and weight of each entry of `data.files` or `data.eval_files`."""
    data = experiment.data
    if data.dataset and key == "data.files":
        return [(shown(data.dataset), dataset_files(experiment), None)]
    entries: Sequence[str | WeightedFiles] = data.files if key == "data.files" else data.eval_files
    weighted = [(each, None) if isinstance(each, str) else (each.path, each.weight) for each in entries]
    return [(shown(pattern), _find_files(experiment, key, pattern), weight) for pattern, weight in weighted]
