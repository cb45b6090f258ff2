"""The run folder: choosing it, and holding it against other runs."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from primus_core.config.experiment import Experiment
from primus_core.errors import ConfigError
from primus_core.events import FILE as EVENTS
from primus_core.files import shown
from primus_core.loading.writer import store, to_yaml


def choose_folder(experiment: Experiment) -> Path:
    if experiment.output:
        return Path(experiment.output)
    stem = f"{experiment.model.name}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(path for name in names if not (path := Path.cwd() / "runs" / name).exists())


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """The lock is the kernel's, so it ends with this process however that ends."""
    from filelock import FileLock, Timeout

    if (folder / "experiment.yaml").exists() and not (folder / EVENTS).exists():
        raise ConfigError(
            f"{shown(folder)} is not a run folder, and a run would overwrite its experiment.yaml. "
            "Choose another output."
        )
    try:
        (folder / "logs").mkdir(parents=True, exist_ok=True)
        held = FileLock(folder / "logs" / ".lock").acquire(blocking=False)
    except Timeout:
        raise ConfigError(
            f"another run is using {shown(folder)}. Stop it, or choose another output."
        ) from None
    except OSError as error:
        raise ConfigError(f"cannot write to {shown(folder)}: {error.strerror}") from error
    with held:
        yield


def record_experiment(folder: Path, experiment: Experiment) -> None:
    (folder / EVENTS).touch()
    store(folder / "experiment.yaml", partial(to_yaml, experiment.model_copy(update={"output": str(folder)})))


def rank_log(folder: Path, rank: int) -> Path:
    return folder / "logs" / f"rank-{rank}.log"
