"""The manual's pages, and the commands and programs that they show."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [page for each in ("*.md", "docs/*.md", "packages/*/README.md") for page in sorted(ROOT.glob(each))]

_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
_FILE = re.compile(r"# ([\w/]+\.\w+)\n")
_NO_COMMANDS = ("", "json", "text", "toml", "yaml")
_PREFIX = re.compile(
    r"(?P<variables>(?:\w+=\S+ )*)"
    r"(?P<uv>uv run (?:--(?:package|extra|group) \S+ |--all-packages |--no-sync )*)?(?:python (?=\S+\.py\b))?"
)


def name_of(page: Path) -> str:
    return str(page.relative_to(ROOT))


def blocks(page: Path, language: str) -> list[str]:
    return [text for kind, text in _BLOCK.findall(page.read_text()) if kind == language]


def files(page: Path) -> dict[str, str]:
    """A block that starts with a comment such as `# amd.yaml` is that file."""
    return {named[1]: text for _, text in _BLOCK.findall(page.read_text()) if (named := _FILE.match(text))}


@dataclass(frozen=True)
class Program:
    """A `python` block. A page's blocks share their variables."""

    text: str


@dataclass(frozen=True)
class Command:
    text: str
    shown: tuple[str, ...] = ()
    """The output that a `console` block shows under it."""

    @property
    def variables(self) -> dict[str, str]:
        return dict(each.split("=", 1) for each in _PREFIX.match(self.text)["variables"].split())

    @property
    def words(self) -> list[str]:
        """Without the variables, `uv run` or `python` in front."""
        return shlex.split(self.text[_PREFIX.match(self.text).end() :], comments=True)

    @property
    def program(self) -> str:
        return self.words[0]


def steps(page: Path) -> list[Command | Program]:
    found: list[Command | Program] = []
    for kind, text in _BLOCK.findall(page.read_text()):
        joined = re.sub(r" *\\\n *", " ", text)
        if kind == "sh":
            found += [Command(line) for line in map(str.strip, joined.splitlines()) if line[:1] not in "#"]
        elif kind == "console":
            parts = (part.splitlines() for part in re.split(r"^\$ ", joined, flags=re.MULTILINE)[1:])
            found += [Command(line, tuple(shown)) for line, *shown in parts]
        elif kind == "python":
            found += [] if _FILE.match(text) else [Program(text)]
        else:
            assert kind in _NO_COMMANDS, (
                f"{name_of(page)}: the tests run no `{kind}` block. Use sh or python."
            )
    return found


def commands(page: Path) -> list[Command]:
    return [step for step in steps(page) if isinstance(step, Command)]


def quoted(page: Path) -> list[str]:
    """What stands between backticks in a sentence or a table."""
    return re.findall(r"`([^`]+)`", _BLOCK.sub("", page.read_text()))
