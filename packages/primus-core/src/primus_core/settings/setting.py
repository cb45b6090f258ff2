"""One value as the user wrote it, and where."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from primus_core.errors import ConfigError

# Text, None, or lists and mappings of those. Nothing has a type until the schema gives it one.
type Raw = Any


@dataclass(frozen=True)
class Setting:
    value: Raw
    where: str
    """`file:line`, or the flag."""
    folder: Path
    """What a relative path in the value is relative to."""
    spelling: str
    """The key as typed, which may be an engine's own name for it."""

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self.where}: {self.spelling}: {problem}")


# Dotted key to value, from one file or from the command line.
type Layer = dict[str, Setting]


def canonical(key: str) -> str:
    """Hyphens equal underscores, except in the names of environment variables."""
    return key if key.startswith("env.") else key.replace("-", "_")


def raise_all(problems: list[ConfigError]) -> None:
    """Report every mistake at once, so that one run of `config check` finds them all."""
    if problems:
        raise ConfigError("\n".join(dict.fromkeys(map(str, problems))))
