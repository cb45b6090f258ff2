"""Gives each source file one name across all reports, and a package and sub-package."""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from primus_ci.checkout import Checkout, is_absolute
from primus_ci.coverage.readers import CoverageReport, Files, Lines


class Names:
    def __init__(self, checkout: Checkout, reports: Iterable[CoverageReport]) -> None:
        self._checkout = checkout
        # One report's relative paths place another's absolute ones, even with no checkout to look in.
        self._relative = {
            path for report in reports if not report.sources for path in report.files if not is_absolute(path)
        }

    def union(self, reports: Iterable[CoverageReport]) -> Files:
        files: Files = defaultdict(Lines)
        for report in reports:
            for path, lines in report.files.items():
                files[self._name(path, report.sources)].merge(lines)
        return dict(files)

    def _name(self, path: str, sources: list[str]) -> str:
        joined = [] if is_absolute(path) else [posixpath.join(source, path) for source in sources]
        found = [
            name for written in [*joined, path] if (name := self._checkout.find(written, self._relative))
        ]
        present = (name for name in found if (self._checkout.root / name).is_file())
        return next(present, None) or next(iter(found), path)


def place(paths: Collection[str], root: Path) -> dict[str, tuple[str, ...]]:
    """For each file (package, sub-package); (package,) if it is loose in a package; () if in none."""
    folders = {path: path.split("/")[:-1] for path in paths}
    foreign = [path for path in paths if is_absolute(path)]
    # Of another machine's absolute paths, only the last folder that they all share says anything.
    shared = len(posixpath.commonprefix([folders[path] for path in foreign])) if foreign else 0
    places = {}
    for path, parts in folders.items():
        first = max(shared - 1, 1) if is_absolute(path) else 0
        start = first
        if "src" in parts[first:]:
            end = parts.index("src", first)
            if path.endswith(".py") and end + 1 < len(parts):
                start = end + 1
            elif end > first:  # services/api/src/db is the sub-package db of services/api
                places[path] = ("/".join(parts[first:end]), *parts[end + 1 : end + 2])
                continue
        elif path.endswith(".py"):
            inits = ("/".join([*parts[: i + 1], "__init__.py"]) for i in range(first, len(parts)))
            packages = (
                i for i, init in enumerate(inits, first) if init in folders or (root / init).is_file()
            )
            start = next(packages, first)
        places[path] = tuple(parts[start : start + 2])
    return places


def unreported(paths: Collection[str], root: Path) -> list[str]:
    """Python files that stand in a measured package and in no report, so that the total leaves them out."""
    packages = {
        parent
        for path in paths
        if path.endswith(".py") and not is_absolute(path)
        for parent in Path(path).parents[:-1]
    }
    packages = {folder for folder in packages if (root / folder / "__init__.py").is_file()}
    outermost = [folder for folder in packages if packages.isdisjoint(folder.parents)]
    files = (file for folder in outermost for file in (root / folder).rglob("*.py") if file.is_file())
    names = (file.relative_to(root).as_posix() for file in files if file.stat().st_size)
    return sorted(name for name in names if name not in paths)
