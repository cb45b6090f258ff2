"""The project's files, and its packages with what each declares."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from primus_ci import git
from primus_ci.config import dig, read_toml
from primus_ci.selection import globs

TEST_FOLDERS = {"tests", "test"}


@dataclass(frozen=True)
class Package:
    name: str
    folder: str  # "." for the project's root
    requires: frozenset[str] | None  # None: declared in a way that only a build can tell
    scripts: frozenset[str]
    plugs_into: frozenset[str]  # entry-point groups


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def is_test_module(path: str) -> bool:
    return bool(re.search(r"(^|/)(test_[^/]*|[^/]*_test)\.py$", path))


def in_test_folder(path: str) -> bool:
    return not TEST_FOLDERS.isdisjoint(path.split("/")[:-1])


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.files, self.submodules = _list_files(root)
        document = read_toml(root / "pyproject.toml")
        self.top = _package(".", document, root.name)
        self.members = list(self._members(dig(document, "tool", "uv", "workspace")))
        self._by_folder = {member.folder: member for member in self.members}

    def owner(self, path: str) -> Package:
        while path and path not in self._by_folder:
            path = path.rpartition("/")[0]
        return self._by_folder.get(path, self.top)

    def in_package(self, path: str) -> bool:
        """In a member, or in the root's own import packages, as against its scripts, documents and tests."""
        first = path.partition("/")[0]
        return self.owner(path) != self.top or (
            self.is_source(path) and (first == "src" or (self.root / first / "__init__.py").is_file())
        )

    def is_source(self, path: str) -> bool:
        """Whether its package's users could load it. Under src/, even a file named like a test ships."""
        inner = path.removeprefix(f"{self.owner(path).folder}/")
        return inner.startswith("src/") or not (is_test_module(inner) or in_test_folder(inner))

    def _members(self, declared: Any) -> Iterator[Package]:
        """Those of the uv workspace; without one, every folder with a pyproject.toml that isn't a fixture."""
        for file in self.files:
            folder, _, name = file.rpartition("/")
            if name != "pyproject.toml" or not folder:
                continue
            if declared is None:
                member = not in_test_folder(file)
            else:
                member = _names(dig(declared, "members"), folder) and not _names(
                    dig(declared, "exclude"), folder
                )
            if member:
                yield _package(folder, read_toml(self.root / file), PurePosixPath(folder).name)


def _names(patterns: Any, folder: str) -> bool:
    return any(globs.match(pattern, folder) == folder for pattern in _strings(patterns))


def _package(folder: str, document: dict[str, Any], default_name: str) -> Package:
    project, poetry = dig(document, "project"), dig(document, "tool", "poetry")
    requirements = [
        dig(project, "dependencies"),
        dig(project, "optional-dependencies"),
        dig(document, "build-system", "requires"),
        # The root's groups install the whole workspace for its developers, which says nothing of its code.
        dig(document, "dependency-groups") if folder != "." else None,
        dig(document, "tool", "uv", "dev-dependencies") if folder != "." else None,
        _keys(poetry, "dependencies"),
        [_keys(poetry, "group", group, "dependencies") for group in _keys(poetry, "group")],
    ]
    requires = (re.match(r"\s*([\w.-]*)", text) for text in _strings(requirements))
    dynamic = {"dependencies", "optional-dependencies"} & set(_strings(dig(project, "dynamic")))
    return Package(
        canonical(str(dig(project, "name") or dig(poetry, "name") or default_name)),
        folder,
        None if dynamic or not (project or poetry) else frozenset(canonical(m[1]) for m in requires if m),
        frozenset(_keys(project, "scripts") + _keys(project, "gui-scripts") + _keys(poetry, "scripts")),
        frozenset(_keys(project, "entry-points") + _keys(poetry, "plugins")),
    )


def _keys(table: Any, *path: str) -> list[str]:
    found = dig(table, *path)
    return list(found) if isinstance(found, dict) else []


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _list_files(root: Path) -> tuple[list[str], list[str]]:
    if git.top(root):
        staged = [entry.split("\t", 1) for entry in git.names(root, "ls-files", "-z", "--stage")]
        names = {path for _, path in staged}.union(git.untracked(root))
        submodules = [path for mode, path in staged if mode.startswith("160000")]
        return sorted(name for name in names if os.path.lexists(root / name)), submodules
    files = []
    for folder, inner, leaves in os.walk(root):
        inner[:] = [
            name
            for name in inner
            if not name.startswith(".")
            and name not in ("__pycache__", "node_modules")
            and not Path(folder, name, "pyvenv.cfg").exists()
        ]
        files += [Path(folder, leaf).relative_to(root).as_posix() for leaf in leaves]
    return sorted(files), []
