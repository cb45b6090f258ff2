"""What a suite can depend on. Where a name could mean several things, it means them all.

Reaching one file of a package reaches all of it, since its code may load any file by a computed name.
"""

import functools
import posixpath
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from enum import Enum, auto

from primus_ci.result import InputError, suggest
from primus_ci.selection.scan import scan
from primus_ci.selection.suites import Suite
from primus_ci.selection.workspace import Package, Workspace, canonical, is_test_module

Node = str | Package
Reach = dict[Node, Node | None]  # each node, and the one it was reached from

_WORD = re.compile(r"[\w.-]+(?:::[\w.-]+)?")
_DATA_FILES = (".json", ".jsonl", ".yaml", ".toml", ".xml", ".csv", ".txt", ".md", ".html", ".png")


class _Edge(Enum):
    IMPORT = auto()  # to a file that is imported, or named in a string
    PACKAGE = auto()  # between packages and their files
    MENTION = auto()  # to a package whose name, command or entry-point group stands in a string


class Graph:
    def __init__(self, workspace: Workspace, changed: Iterable[str], alternatives: list[str]) -> None:
        self._workspace = workspace
        self._packages = [workspace.top, *workspace.members]
        # Deleted files stay in, so that what still imports them is found.
        self._files = {*workspace.files, *changed}
        self._modules: dict[str, set[str]] = defaultdict(set)
        self._scripts: dict[str, set[str]] = defaultdict(set)
        self._sources: dict[Package, list[str]] = defaultdict(list)
        self._names: dict[str, set[Package]] = defaultdict(set)
        for file in sorted(self._files):
            self._index(file)
        for package in self._packages:
            for name in (package.name, *package.scripts, *package.plugs_into):
                self._names[canonical(name)].add(package)
        groups = {group for package in self._packages for group in package.plugs_into}
        for group in set(alternatives) - groups:
            raise InputError(
                f"tool.primus-ci.alternatives: no entry points in {group!r}; {suggest(group, groups)}"
            )
        self._alternatives = set(alternatives)
        self._edges = functools.cache(lambda node: list(dict.fromkeys(self._find_edges(node))))

    def reach(self, suite: Suite, *, imports_only: bool = False) -> Reach:
        own = sorted(filter(suite.holds, self._files))
        homes = {self._workspace.owner(place) for place in suite.tests}
        start: list[Node] = [*own]
        if not imports_only:
            # Tests outside the members are there to cross them, and pytest loads every installed plugin.
            crossing = self._workspace.top in homes
            start += [p for p in self._packages if crossing or p in homes or "pytest11" in p.plugs_into]
        shared = self._alternatives & {group for home in homes for group in home.plugs_into}
        rivals = {package for package in self._packages if package.plugs_into & shared} - homes
        reach: Reach = dict.fromkeys(start)
        queue = deque(start)
        while queue:
            node = queue.popleft()
            in_suite = isinstance(node, str) and suite.holds(node)
            for kind, target in self._edges(node):
                if target in reach or (imports_only and kind is not _Edge.IMPORT):
                    continue
                if kind is _Edge.MENTION and target in rivals and not in_suite:
                    continue
                reach[target] = node
                queue.append(target)
        return reach

    def _index(self, file: str) -> None:
        owner = self._workspace.owner(file)
        source = self._workspace.is_source(file)
        if source and self._workspace.in_package(file):
            self._sources[owner].append(file)
        if not file.endswith(".py"):
            return
        self._scripts[posixpath.basename(file)].add(file)
        parts = file.removesuffix(".py").split("/")
        name = parts[:-1] if parts[-1] == "__init__" else parts
        for start in range(len(name)):
            # Any folder that isn't itself a package could be on sys.path.
            if start == 0 or "/".join([*parts[:start], "__init__.py"]) not in self._files:
                self._modules[".".join(name[start:])].add(file)
        # The names that its package is imported by.
        inner = file.removeprefix(f"{owner.folder}/").split("/")
        if source and (inner[0] == "src" or inner[1:] == ["__init__.py"]):
            self._names[canonical(inner[inner[0] == "src"].removesuffix(".py"))].add(owner)

    def _find_edges(self, node: Node) -> Iterator[tuple[_Edge, Node]]:
        if isinstance(node, Package):
            required: list[Node] = [
                p for p in self._packages if node.requires is None or p.name in node.requires
            ]
            required += self._sources[node]
            yield from ((_Edge.PACKAGE, target) for target in required)
            return
        workspace, path = self._workspace, self._workspace.root / node
        # The root holds loose scripts and shared fixtures. Using one is no reason to use them all.
        if workspace.in_package(node):
            yield _Edge.PACKAGE, workspace.owner(node)
        if path.is_symlink() and (real := path.resolve()).is_relative_to(workspace.root):
            yield _Edge.PACKAGE, workspace.owner(linked := real.relative_to(workspace.root).as_posix())
            yield _Edge.IMPORT, linked
        references = scan(path)
        if references is None:
            yield from ((_Edge.PACKAGE, package) for package in self._packages)
            yield from ((_Edge.IMPORT, file) for file in sorted(self._files) if file.endswith(".py"))
            return
        folder = posixpath.dirname(node)
        files = set(self._loaded_with(node))
        for dots, name in references.imports:
            files.update(self._beside(posixpath.normpath(posixpath.join(folder, *[".."] * (dots - 1))), name))
            files.update(() if dots else self._absolute(name))
        mentioned: set[Package] = set()
        for text in references.strings:
            files.update(self._named_files(text, node))
            mentioned.update(self._named_packages(text))
        yield from ((_Edge.IMPORT, file) for file in sorted(files))
        yield from ((_Edge.MENTION, package) for package in self._packages if package in mentioned)

    def _loaded_with(self, file: str) -> Iterator[str]:
        """The packages round a module, and the conftest.py files above a test."""
        parts = file.split("/")
        for depth in range(len(parts) if file.endswith(".py") else 0):
            for name in ["__init__.py", *["conftest.py"] * is_test_module(file)]:
                if (found := "/".join([*parts[:depth], name])) in self._files:
                    yield found

    def _beside(self, folder: str, name: str) -> Iterator[str]:
        """A relative import; or an absolute one in a script, whose own folder is on sys.path."""
        for part in name.split("."):
            folder = posixpath.normpath(posixpath.join(folder, part))
            yield from self._files & {f"{folder}.py", f"{folder}/__init__.py"}

    def _absolute(self, name: str) -> Iterator[str]:
        parts = name.split(".")
        for length in range(1, len(parts) + 1):
            yield from self._modules.get(".".join(parts[:length]), ())

    def _named_files(self, text: str, source: str) -> Iterator[str]:
        """`pkg.module:attribute`, `python -m pkg.module`, `tools/script.py`, `import module` in a snippet."""
        for word in _WORD.findall(text):
            if word.endswith(".py"):
                # A path into another member has that member's folder in it, which counts as a mention.
                near = (self._workspace.top, self._workspace.owner(source))
                scripts = self._scripts.get(word, ()) if word != "__init__.py" else ()
                yield from (script for script in scripts if self._workspace.owner(script) in near)
            elif word.endswith(_DATA_FILES):  # report.xml is no attribute of report.py
                yield from self._modules.get(word, ())
            elif "." in word.strip("."):
                yield from self._absolute(word)
                yield from self._modules.get(f"{word}.__main__", ())
        for name in re.findall(r"(?:\bimport|\bfrom|-m)\s+([\w.]+)", text):
            yield from self._absolute(name)

    def _named_packages(self, text: str) -> Iterator[Package]:
        for word in _WORD.findall(text):
            yield from self._names.get(canonical(word.strip(".")), ())
        # A path into another member, whole or as one of its joined parts.
        for member in self._workspace.members:
            if posixpath.basename(member.folder) in text.split("/"):
                yield member
