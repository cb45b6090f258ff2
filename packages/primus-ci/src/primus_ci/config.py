"""`[tool.primus-ci]` in pyproject.toml. Every key is optional, and an unknown one is refused."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from primus_ci import git, inputs
from primus_ci.result import InputError, suggest

CADENCES = ("pull-request", "merge-queue", "nightly")
MATRIX_KEYS = ("suite", "group", "package", "tests")


@dataclass(frozen=True)
class SuiteConfig:
    name: str
    tests: list[str]
    split: bool
    always: bool | None
    cadence: str
    matrix: dict[str, Any]


@dataclass(frozen=True)
class Rule:
    paths: list[str]
    suites: list[str]
    only: bool


@dataclass(frozen=True)
class CoverageConfig:
    priority: list[str]
    notes: dict[str, str]
    tiers: list[float]


@dataclass(frozen=True)
class Config:
    root: Path
    suites: list[SuiteConfig]
    rules: list[Rule]
    alternatives: list[str]
    coverage: CoverageConfig


def read_toml(path: Path) -> dict[str, Any]:
    import tomllib

    try:
        return tomllib.loads(inputs.decode(path.read_bytes())) if path.is_file() else {}
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"{path}: {error}") from error


def dig(table: Any, *keys: str) -> Any:
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table


def load() -> Config:
    """The project is the nearest folder that has our table or is a uv workspace, else the checkout."""
    here = Path.cwd()
    top = git.top(here) or here
    for folder in (here, *here.parents):
        document = read_toml(folder / "pyproject.toml")
        if dig(document, "tool", "primus_ci") is not None:
            raise InputError(f"{folder / 'pyproject.toml'}: the table is spelt [tool.primus-ci]")
        values = dig(document, "tool", "primus-ci")
        if values is not None or dig(document, "tool", "uv", "workspace") is not None or folder == top:
            break
    return _parse(folder, {} if values is None else values)


_Kind = tuple[str, Callable[[Any], bool]]


def _list_of(value: Any, *kinds: type) -> bool:
    return isinstance(value, list) and all(type(item) in kinds for item in value)


_FLAG: _Kind = ("true or false", lambda value: isinstance(value, bool))
_NAMES: _Kind = ("a list of strings", lambda value: _list_of(value, str))
_PATHS: _Kind = (
    "a list of one or more paths",
    lambda value: bool(value) and _list_of(value, str) and all(value),
)
_TABLE: _Kind = ("a table", lambda value: isinstance(value, dict))
_TABLES: _Kind = ("an array of tables", lambda value: _list_of(value, dict))
_CADENCE: _Kind = (" or ".join(map(repr, CADENCES)), lambda value: value in CADENCES)
_NOTES: _Kind = (
    "a table of strings (quote a name that has a dot)",
    lambda value: isinstance(value, dict) and _list_of(list(value.values()), str),
)
_MATRIX: _Kind = (
    f"a table of strings, numbers or booleans, without the keys {', '.join(MATRIX_KEYS)}",
    lambda value: (
        isinstance(value, dict)
        and _list_of(list(value.values()), str, int, float, bool)
        and not value.keys() & MATRIX_KEYS
    ),
)
_TIERS: _Kind = (
    "two percentages, the higher first",
    lambda value: _list_of(value, int, float) and len(value) == 2 and 100 >= value[0] >= value[1] >= 0,
)
_REQUIRED = object()


def _checked(where: str, values: Any, **keys: tuple[_Kind, Any]) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise InputError(f"{where}: expected a table, got {values!r}")
    for key in values.keys() - keys:
        raise InputError(f"{where}: unknown key {key!r}; {suggest(key, keys)}")
    for key, ((expected, holds), default) in keys.items():
        if key in values and not holds(values[key]):
            raise InputError(f"{where}.{key}: expected {expected}, got {values[key]!r}")
        if key not in values and default is _REQUIRED:
            raise InputError(f"{where}: {key!r} is missing; expected {expected}")
    return {key: values.get(key, default) for key, (_, default) in keys.items()}


def _parse(root: Path, values: Any) -> Config:
    where = f"{root / 'pyproject.toml'}: tool.primus-ci"
    top = _checked(
        where,
        values,
        suites=(_TABLE, {}),
        rules=(_TABLES, []),
        alternatives=(_NAMES, []),
        coverage=(_TABLE, {}),
    )
    suite = {
        "tests": (_PATHS, _REQUIRED),
        "split": (_FLAG, False),
        "always": (_FLAG, None),
        "cadence": (_CADENCE, CADENCES[0]),
        "matrix": (_MATRIX, {}),
    }
    rule = {"paths": (_PATHS, _REQUIRED), "suites": (_NAMES, _REQUIRED), "only": (_FLAG, False)}
    coverage = {"priority": (_NAMES, []), "notes": (_NOTES, {}), "tiers": (_TIERS, [80, 50])}
    return Config(
        root,
        [
            SuiteConfig(name, **_checked(f"{where}.suites.{name}", table, **suite))
            for name, table in top["suites"].items()
        ],
        [Rule(**_checked(f"{where}.rules[{i}]", table, **rule)) for i, table in enumerate(top["rules"])],
        top["alternatives"],
        CoverageConfig(**_checked(f"{where}.coverage", top["coverage"], **coverage)),
    )
