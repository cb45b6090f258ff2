"""The suites: those that the configuration names, else those that the layout shows."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from primus_ci.config import CADENCES, Config, SuiteConfig
from primus_ci.result import InputError
from primus_ci.selection import globs
from primus_ci.selection.workspace import TEST_FOLDERS, Workspace, is_test_module

_UNIT = re.compile(r"unit([-_]?tests?)?")


@dataclass
class Suite:
    name: str
    group: str
    tests: list[str]  # files and folders
    package: str | None  # the member that holds them all
    always: bool
    cadence: str = CADENCES[0]
    matrix: dict[str, Any] = field(default_factory=dict)

    def holds(self, path: str) -> bool:
        return any(globs.within(path, place) for place in self.tests)


def find(config: Config, workspace: Workspace) -> list[Suite]:
    suites = [suite for table in config.suites for suite in _configured(table, workspace)] or _discovered(
        workspace
    )
    names = [suite.name for suite in suites]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"two suites are named {repeated!r}; name them apart in [tool.primus-ci.suites]")
    return suites


def _package(workspace: Workspace, places: list[str]) -> str | None:
    owners = {workspace.owner(place) for place in places}
    return owners.pop().name if len(owners) == 1 and workspace.top not in owners else None


def _configured(table: SuiteConfig, workspace: Workspace) -> list[Suite]:
    matches = (globs.match(pattern, file) for pattern in table.tests for file in workspace.files)
    places = sorted({place for place in matches if place})
    if not places:
        raise InputError(
            f"tool.primus-ci.suites.{table.name}.tests: nothing matches {', '.join(table.tests)}"
        )
    parts = defaultdict(list)
    for place in places:
        package = _package(workspace, [place])
        # A package with one match names its suite. Otherwise the match's own name tells them apart.
        alone = package and sum(_package(workspace, [other]) == package for other in places) == 1
        label = [package] if alone else [package, place.rpartition("/")[2].removesuffix(".py")]
        parts["-".join(filter(None, [table.name, *label])) if table.split else table.name].append(place)
    always = bool(_UNIT.fullmatch(table.name)) if table.always is None else table.always
    return [
        Suite(name, table.name, tests, _package(workspace, tests), always, table.cadence, table.matrix)
        for name, tests in parts.items()
    ]


def _discovered(workspace: Workspace) -> list[Suite]:
    """A suite for each package's tests, split by sub-folder where one of those holds the unit tests."""
    entries: dict[str, set[str]] = defaultdict(set)  # a test folder and its children that hold tests
    for file in filter(is_test_module, workspace.files):
        parts, home = file.split("/"), workspace.owner(file).folder
        inner = range(0 if home == "." else home.count("/") + 1, len(parts) - 1)
        depth = next((i + 1 for i in inner if parts[i] in TEST_FOLDERS), len(parts) - 1)
        entries["/".join(parts[:depth]) or "."].add(parts[depth])
    found: dict[tuple[str | None, str], list[str]] = defaultdict(list)
    for folder, children in sorted(entries.items()):
        package = _package(workspace, [folder])
        if folder.rpartition("/")[2] in TEST_FOLDERS and not any(map(_UNIT.fullmatch, children)):
            found[package, "tests"].append(folder)
            continue
        for child in sorted(children):
            group = "tests" if child.endswith(".py") else "unit" if _UNIT.fullmatch(child) else child
            found[package, group].append(f"{folder}/{child}".removeprefix("./"))
    suites = []
    for (package, group), tests in found.items():
        name = group if package is None else package if group == "tests" else f"{group}-{package}"
        suites.append(Suite(name, group, tests, package, always=group == "unit"))
    return suites or [Suite("all", "tests", ["."], None, always=False)]
