"""A Hugging Face dataset, as the Arrow files that the `datasets` library keeps of it. No code from it is run."""

from pathlib import Path

from primus_core.config.data import Data
from primus_core.config.experiment import Experiment
from primus_core.errors import suggest
from primus_core.files import shown


def dataset_files(experiment: Experiment, evaluated: list[Path]) -> list[Path]:
    data = experiment.data
    assert data.dataset
    try:
        import datasets
    except ModuleNotFoundError as error:
        problem = "this needs the datasets package: `uv run --with datasets ...` or `pip install datasets`"
        raise experiment.error(problem, "data.dataset") from error
    saved = any(Path(data.dataset, name).is_file() for name in ("state.json", "dataset_dict.json"))
    if saved and data.subset:
        raise experiment.error("a folder from `save_to_disk` has no subsets", "data.subset")
    try:
        found = (
            datasets.load_from_disk(data.dataset)
            if saved
            else datasets.load_dataset(data.dataset, data.subset)
        )
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        cause = " ".join(str(error.__cause__ or error).split())
        raise experiment.error(f"cannot load {shown(data.dataset)}: {cause}", "data.dataset") from error
    splits = found if isinstance(found, dict) else {"train": found}
    if data.split not in splits:
        problem = f"{shown(data.dataset)} has no split {data.split!r}, only {', '.join(splits)}."
        raise experiment.error(problem + suggest(data.split, splits), "data.split", "data.dataset")
    # The library reads a folder by its own rules, so a file in it cannot be passed over.
    read = {Path(name).resolve() for name in _files_of_split(data)} if evaluated and not saved else set()
    if both := [path for path in evaluated if path.resolve() in read]:
        problem = f"{shown(both[0])} is part of the split to train on. Name the folder in data.files instead."
        raise experiment.error(problem, *experiment.eval_keys)
    return [Path(each["filename"]) for each in splits[data.split].cache_files]


def _files_of_split(data: Data) -> list[str]:
    import datasets

    files = datasets.load_dataset_builder(data.dataset, data.subset).config.data_files or {}
    return list(files.get(data.split, ()))
