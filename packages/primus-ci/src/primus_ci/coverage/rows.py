"""Adds files up by package and sub-package."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from primus_ci.config import CoverageConfig
from primus_ci.coverage.readers import Files, Lines

Row = dict[str, Any]


def figures(files: Iterable[Lines]) -> Row:
    lines = covered = 0
    for file in files:
        lines += len(file.measured)
        covered += len(file.covered)
    return {"lines": lines, "covered": covered, "percent": 100 * covered / lines if lines else None}


@dataclass
class Table:
    union: Files
    columns: dict[str, Files]
    baseline: Files
    places: dict[str, tuple[str, ...]]
    config: CoverageConfig

    def __post_init__(self) -> None:
        self._members: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for path, place in self.places.items():
            for depth in range(len(place) + 1):
                self._members[place[:depth]].append(path)

    def total(self) -> Row:
        return self._figures(())

    def packages(self) -> list[Row]:
        children = defaultdict(list)
        for key in self._members:
            if len(key) == 2:
                children[key[:1]].append(key)
        packages = [key for key in self._members if len(key) == 1]
        return [
            row | {"subpackages": self._ranked(children[(row["name"],)])} for row in self._ranked(packages)
        ]

    def _ranked(self, keys: Iterable[tuple[str, ...]]) -> list[Row]:
        """Priority rows in the order given, then the rest from the best covered down."""
        rows = [
            {"name": "/".join(key), **self._figures(key), "note": self.config.notes.get("/".join(key))}
            for key in keys
        ]
        priority = self.config.priority

        def rank(row: Row) -> tuple[int, float, str]:
            # A package with a priority sub-package moves up with it.
            named = (i for i, name in enumerate(priority) if f"{name}/".startswith(f"{row['name']}/"))
            return next(named, len(priority)), -row["percent"], row["name"]

        return sorted((row for row in rows if row["lines"]), key=rank)

    def _figures(self, key: tuple[str, ...]) -> Row:
        def within(files: Files) -> Row:
            return figures(files[path] for path in self._members[key] if path in files)

        row = within(self.union)
        if not row["lines"]:
            return row
        good, fair = self.config.tiers
        row["tier"] = "good" if row["percent"] >= good else "fair" if row["percent"] >= fair else "poor"
        # Each column is a share of all measured lines, so that leaving a file out cannot flatter it.
        covered = {label: within(files)["covered"] for label, files in self.columns.items()}
        row["columns"] = {
            label: {"covered": count, "percent": 100 * count / row["lines"]}
            for label, count in covered.items()
        }
        before = within(self.baseline)["percent"]
        row["change"] = None if before is None else row["percent"] - before
        return row
