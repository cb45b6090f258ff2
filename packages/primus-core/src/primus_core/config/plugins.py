"""A user's Python files that add objectives and model families."""

import shlex
import sys
import traceback
from collections.abc import Iterable
from importlib import util
from pathlib import Path
from types import ModuleType

from primus_core.config.objective import Objective, objectives
from primus_core.errors import ConfigError
from primus_core.files import shown
from primus_core.model.added import added_families
from primus_core.model.family import Family

_sources: dict[str, tuple[Path, bytes]] = {}
"""By module, so that a file which is edited between two runs of one process is read again."""
_tasks: set[str] = set()


def load_plugins(paths: Iterable[str]) -> None:
    """Each file is imported under its own name, which is how `Objective.loss` finds its function."""
    for path in map(Path, paths):
        if path.suffix != ".py" or not path.is_file():
            raise ConfigError(f"expected a Python file, and there is none at {shown(path)}")
        source = path, path.read_bytes()
        if _sources.get(path.stem) != source:
            _register(_imported(*source), path)
            _sources[path.stem] = source


def require_plugins(paths: Iterable[str], run: Path) -> None:
    """A checkpoint may come from anyone, so the files that it names are never run unasked."""
    if missing := [shown(path) for path in paths if Path(path).stem not in _sources]:
        listed = shlex.quote(missing[0] if len(missing) == 1 else f"[{', '.join(missing)}]")
        raise ConfigError(
            f"{shown(run)} was trained with code of its own. If you trust it, add --plugins {listed}"
        )


def _imported(path: Path, text: bytes) -> ModuleType:
    name = path.stem
    if not name.isidentifier():
        raise ConfigError(
            f"Python cannot import {shown(path)}. Name it with letters, digits and underscores."
        )
    other = None if name in _sources else util.find_spec(name)
    if other and other.origin and Path(other.origin).resolve() != path.resolve():
        raise ConfigError(f"{shown(path)} has the name of the module {other.origin}. Rename it.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the files that it imports, and last so as to hide no package
    spec = util.spec_from_file_location(name, path)
    assert spec
    module = sys.modules[name] = util.module_from_spec(spec)
    try:
        exec(compile(text, path, "exec", dont_inherit=True), vars(module))  # noqa: S102  (bytecode may be stale)
    except Exception as error:
        del sys.modules[name]
        lines = [
            each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == str(path)
        ]
        place = shown(path) + (f":{lines[-1]}" if lines else "")
        raise ConfigError(f"{place}: {type(error).__name__}: {error}") from error
    return module


def _register(module: ModuleType, path: Path) -> None:
    public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    tasks = {name.lower(): value for name, value in public.items() if isinstance(value, Objective)}
    families = {
        each.model_type: each()
        for each in public.values()
        if isinstance(each, type) and issubclass(each, Family) and each.__module__ == module.__name__
        if hasattr(each, "model_type")
    }
    if not (tasks or families):
        raise ConfigError(f"{shown(path)} defines no Objective, and no Family with a model_type")
    if taken := (tasks.keys() & objectives().keys()) - _tasks:
        raise ConfigError(
            f"{shown(path)} defines the task {min(taken)}, which exists already. Rename its variable."
        )
    _tasks.update(tasks)
    objectives().update(tasks)
    added_families().update(families)
