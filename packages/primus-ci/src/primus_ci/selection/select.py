"""Decides, for each suite, whether a change can affect it, and why."""

import functools
import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from primus_ci.config import CADENCES, Config, Rule
from primus_ci.result import InputError, suggest
from primus_ci.selection import globs
from primus_ci.selection.changes import Changes
from primus_ci.selection.graph import Graph, Node, Reach
from primus_ci.selection.suites import Suite
from primus_ci.selection.workspace import Package, Workspace, in_test_folder, is_test_module

# All packages share one environment, so any of these can change what every test runs on.
_ENVIRONMENT = re.compile(
    r"(^|/)(pyproject\.toml|setup\.(py|cfg)|(requirements|constraints)[^/]*\.(txt|in)|[^/]*[.-]lock(\.\w+)?"
    r"|pylock[^/]*\.toml|go\.sum|uv\.toml|\.python-version|\.gitmodules)$"
)


@dataclass
class Decision:
    suite: Suite
    selected: bool = False
    reasons: list[str] = field(default_factory=list)


class Selector:
    def __init__(self, config: Config, workspace: Workspace, suites: list[Suite], changes: Changes) -> None:
        self._rules, self._workspace, self._suites, self._changes = config.rules, workspace, suites, changes
        graph = Graph(workspace, changes.paths, config.alternatives)
        by_name = {suite.name: suite for suite in suites}
        self._reach = functools.cache(lambda name, only: graph.reach(by_name[name], imports_only=only))
        for name in {name for rule in self._rules for name in rule.suites}:
            if not any(_is_called(suite, name) for suite in suites):
                known = {*by_name, *(suite.group for suite in suites)}
                raise InputError(f"tool.primus-ci.rules: no suite is named {name!r}; {suggest(name, known)}")
        unplaced = (self._unplaced(path) for path in changes.paths)
        self.everything = [changes.unknown] if changes.unknown else list(filter(None, unplaced))

    def decide(self, suite: Suite, cadence: str) -> Decision:
        if CADENCES.index(suite.cadence) > CADENCES.index(cadence):
            return Decision(suite, False, [f"its cadence is {suite.cadence}"])
        if cadence == "nightly":
            return Decision(suite, True, ["the nightly run takes every suite"])
        if suite.always:
            return Decision(suite, True, ["it always runs"])
        reasons = self.everything or [
            why for path in self._changes.paths if (why := self._affects(path, suite))
        ]
        return Decision(suite, bool(reasons), reasons or ["it depends on nothing that changed"])

    def _matching(self, path: str) -> list[Rule]:
        return [rule for rule in self._rules if any(globs.match(pattern, path) for pattern in rule.paths)]

    def _unplaced(self, path: str) -> str | None:
        """Why this path selects everything, if it does."""
        workspace = self._workspace
        if _ENVIRONMENT.search(path) and (not path.endswith(".py") or path.endswith("setup.py")):
            return f"{path} can change what is installed"
        if path == ".." or path.startswith("../"):
            return f"{path} is outside the project"
        rules = self._matching(path)
        if any(rule.only for rule in rules):
            return None
        if any(globs.within(path, submodule) for submodule in workspace.submodules):
            return f"{path} is a submodule"
        in_suite = any(suite.holds(path) for suite in self._suites)
        if in_suite and self._is_plain_test(path):
            return None
        if in_test_folder(path) and not path.endswith(".py"):
            return f"{path} is a fixture that any test could read"
        if workspace.owner(path) == workspace.top and not rules:
            if workspace.in_package(path):
                return f"{path} is in the root package, which any test could use"
            return f"{path} is in no package, and no rule places it"
        return None

    def _affects(self, path: str, suite: Suite) -> str | None:
        if suite.holds(path):
            return f"{path} is part of it"
        rules = self._matching(path)
        if any(_is_called(suite, name) for rule in rules for name in rule.suites):
            return f"{path} matches a rule that names it"
        narrowed = any(rule.only for rule in rules)
        reach = self._reach(suite.name, narrowed)
        owner = self._workspace.owner(path)
        if owner in reach and self._workspace.in_package(path) and not self._is_plain_test(path):
            return f"{path} is in {owner.name}{_link(reach, owner)}"
        if path in reach:
            return f"{path} changed{_link(reach, path)}"
        return None

    def _is_plain_test(self, path: str) -> bool:
        """Such a file matters only to its own suite and to what imports it."""
        return is_test_module(path) and not self._workspace.is_source(path)


def _is_called(suite: Suite, name: str) -> bool:
    return name == suite.group or fnmatchcase(suite.name, name)


def _link(reach: Reach, node: Node) -> str:
    """The last link that brought the suite to this node."""
    source = reach[node]
    if source is None:
        return ""
    return f", which {source.name} requires" if isinstance(source, Package) else f", which {source} refers to"
