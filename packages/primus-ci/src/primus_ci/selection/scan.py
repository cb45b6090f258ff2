"""What one file refers to: the modules it imports, and the strings that could name other code."""

import ast
import warnings
from dataclasses import dataclass, field
from pathlib import Path

from primus_ci import inputs

_SETTINGS = (".yaml", ".yml", ".json", ".ini", ".cfg", ".toml", ".sh")
_LARGEST_SETTINGS = 1 << 20  # beyond this it is data


@dataclass
class References:
    imports: set[tuple[int, str]] = field(default_factory=set)  # leading dots and dotted name
    strings: set[str] = field(default_factory=set)


def scan(path: Path) -> References | None:
    """None if there is no telling."""
    try:
        if path.suffix == ".py":
            with warnings.catch_warnings(action="ignore"):  # about the scanned file's own escapes
                return _python(ast.parse(path.read_bytes()))
        if (
            path.suffix in _SETTINGS
            and path.name != "pyproject.toml"
            and path.stat().st_size < _LARGEST_SETTINGS
        ):
            return References(strings={inputs.decode(path.read_bytes())})
    except FileNotFoundError:
        pass  # deleted by the change, so it refers to nothing
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None
    return References()


def _python(tree: ast.AST) -> References:
    found = References()
    prose = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found.imports.update((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            found.imports.update((node.level, prefix + alias.name) for alias in node.names)
        elif isinstance(node, ast.Assign | ast.AnnAssign) and "pytest_plugins" in _targets(node):
            named = (part.value for part in ast.walk(node) if isinstance(part, ast.Constant))
            found.imports.update((0, name) for name in named if isinstance(name, str))
        elif isinstance(node, ast.Expr):
            prose.add(node.value)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            # A docstring runs nothing, unless it is a doctest.
            found.strings.add(node.value if node not in prose or ">>>" in node.value else "")
    return found


def _targets(node: ast.Assign | ast.AnnAssign) -> list[str]:
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    return [target.id for target in targets if isinstance(target, ast.Name)]
