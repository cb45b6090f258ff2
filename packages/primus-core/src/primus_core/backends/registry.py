"""Finding the installed backends, and caching what is slow to ask them."""

import json
import subprocess
import sys
from dataclasses import asdict
from functools import cache
from importlib import metadata
from pathlib import Path

from pydantic import TypeAdapter

from primus_core.backends.install import install_command
from primus_core.backends.protocol import Backend
from primus_core.backends.traits import EngineTraits
from primus_core.config.native import NativeKey
from primus_core.digests import digest_of
from primus_core.errors import ConfigError, PrimusError
from primus_core.files import cache_root, write_whole

# Named here only so that a file that mentions one still loads where it is not installed.
_OURS = ("megatron", "titan", "maxtext")


@cache
def _installed() -> dict[str, metadata.EntryPoint]:
    return {point.name: point for point in metadata.entry_points(group="primus.backends")}


def backend_names() -> list[str]:
    return list(dict.fromkeys([*_OURS, *_installed()]))


def default_backend() -> str:
    return next((name for name in backend_names() if name in _installed()), _OURS[0])


def find_backend(name: str) -> Backend | None:
    backend: Backend | None = _installed()[name].load() if name in _installed() else None
    return backend


def require_backend(name: str) -> Backend:
    if backend := find_backend(name):
        return backend
    if name not in _OURS:
        raise ConfigError(f"the {name} backend is not installed")
    raise ConfigError(f"the {name} backend is not installed. To get it, run `{install_command(name)}`")


def engine_traits(name: str) -> EngineTraits:
    return getattr(require_backend(name), "traits", EngineTraits())


def versions(backend: Backend) -> dict[str, str]:
    return {name: metadata.version(name) for name in ("primus-core", *backend.packages)}


def native_schema(backend: Backend) -> list[NativeKey]:
    # An editable install changes without a new version, so the backend's newest file counts too.
    home = Path(sys.modules[_installed()[backend.name].module].__file__ or "").parent
    edited = max((path.stat().st_mtime_ns for path in home.glob("config/*.py")), default=0)
    path = cache_root() / "schemas" / f"{backend.name}-{digest_of([versions(backend), edited])[:16]}.json"
    if not path.exists():
        print(f"Reading {backend.packages[1]}'s own settings, once for this version...", file=sys.stderr)
        # In its own process, so that the engine's start-up noise and state stay out of this one.
        code = (
            "import sys; from primus_core.backends.registry import _save_schema; _save_schema(*sys.argv[1:])"
        )
        command = [sys.executable, "-P", "-c", code, backend.name, str(path)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            cause = "\n".join(done.stderr.strip().splitlines()[-5:])
            raise PrimusError(f"could not read the settings of {backend.packages[1]}:\n{cause}")
    return _read_schema(path)


@cache
def _read_schema(path: Path) -> list[NativeKey]:
    return TypeAdapter(list[NativeKey]).validate_json(path.read_text())


def _save_schema(name: str, path: str) -> None:
    write_whole(Path(path), json.dumps([asdict(key) for key in require_backend(name).schema()]))
