"""YAML to a flat layer of settings.

PyYAML only composes here and never constructs, so no tag runs and no scalar is given a type:
`010`, `no` and `4:00:00` stay as typed.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from primus_core.errors import ConfigError
from primus_core.files import read_text, shown
from primus_core.settings.setting import Layer, Raw, Setting, canonical
from primus_core.settings.variables import expand

MAX_CHARACTERS = 4 * 2**20
MAX_DEPTH = 32
MAX_VALUES = 200_000  # counted after aliases are expanded

# libyaml is ten times as quick. It recurses with no limit and words its errors worse, so it gets short texts.
_FAST, _SHORT = getattr(yaml, "CSafeLoader", yaml.SafeLoader), 1000
_NULLS = {"", "~", "null", "Null", "NULL"}
# As in text copied from a web page. YAML would take one in an indent or after a key for part of a word.
_NO_BREAK_SPACE = re.compile(r"^[ -]*(?:[\w.-]+:)?\xa0", re.MULTILINE)
_OWN_TAGS = "tag:yaml.org,2002:"


def read_file(path: Path) -> Layer:
    text = read_text(path, MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise ConfigError(f"{shown(path)}: too large for an experiment file (the limit is 4 MiB)")
    if "\xa0" in text and (found := _NO_BREAK_SPACE.search(text)):
        line = text.count("\n", 0, found.start()) + 1
        raise ConfigError(f"{shown(path)}:{line}: this line has a no-break space. Use a plain one.")
    reader = _Reader(shown(path), path.parent, numbered=True)
    root = reader.compose(text)
    if root is None or (isinstance(root, yaml.ScalarNode) and not root.value):
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{reader.where(root)}: expected settings in the form `key: value`")
    return reader.flatten(root, "")


def read_argument(key: str, text: str, where: str) -> Layer:
    """One override. Only a value in brackets or braces is read as YAML."""
    reader = _Reader(where, Path.cwd(), numbered=False)
    node: yaml.Node | None = None
    if re.fullmatch(r"\[.*\]|\{.*\}", text.strip(), re.DOTALL) and not key.startswith("env."):
        try:
            node = reader.compose(text)
        except ConfigError:
            # Text such as the pattern `[0]*3+[1]`. A field that needs a list will refuse it.
            node = None
    return reader.flatten(node or yaml.ScalarNode(_OWN_TAGS + "str", text), key)


class _Reader:
    def __init__(self, name: str, folder: Path, *, numbered: bool) -> None:
        self.name, self.folder, self.numbered = name, folder, numbered
        self.values = 0

    def where(self, node: yaml.Node) -> str:
        return f"{self.name}:{node.start_mark.line + 1}" if self.numbered else self.name

    def compose(self, text: str) -> yaml.Node | None:
        try:
            node: yaml.Node | None = yaml.compose(
                text, _FAST if len(text) < _SHORT and "\t" not in text else yaml.SafeLoader
            )
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            problem = " ".join(filter(None, [error.context, error.problem]))
            if "'\\t'" in problem:
                problem = "YAML is indented with spaces, and this line has a tab"
            elif text.lstrip().startswith("```"):
                problem = "remove the Markdown fence (```) around the settings"
            raise ConfigError(f"{self.name}:{line}: not valid YAML: {problem}") from error
        except yaml.YAMLError as error:
            raise ConfigError(f"{self.name}: not valid YAML: {str(error).splitlines()[0]}") from error
        except RecursionError:
            raise ConfigError(f"{self.name}: nested more than {MAX_DEPTH} levels deep") from None
        return node

    def flatten(self, node: yaml.Node, prefix: str) -> Layer:
        layer: Layer = {}
        for spelling, place, leaf in self._leaves(node, prefix, node, 0):
            key = canonical(spelling)
            if key in layer:
                raise ConfigError(f"{self.where(place)}: {key} is given twice (first at {layer[key].where})")
            layer[key] = Setting(self._value(leaf, spelling, 0), self.where(place), self.folder, spelling)
        return layer

    def _leaves(
        self, node: yaml.Node, key: str, place: yaml.Node, depth: int
    ) -> Iterator[tuple[str, yaml.Node, yaml.Node]]:
        if not isinstance(node, yaml.MappingNode) or (key and not node.value):
            yield key, place, node
            return
        for name, child in self._pairs(node, depth).values():
            yield from self._leaves(child, f"{key}.{name.value}" if key else name.value, name, depth + 1)

    def _pairs(self, node: yaml.MappingNode, depth: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        self._visit(node, depth)
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for name, child in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise ConfigError(f"{self.where(name)}: a key must be plain text")
            if name.tag == _OWN_TAGS + "merge":
                for base in child.value if isinstance(child, yaml.SequenceNode) else [child]:
                    if not isinstance(base, yaml.MappingNode):
                        raise ConfigError(f"{self.where(name)}: `<<` takes a mapping or a list of mappings")
                    merged = self._pairs(base, depth + 1) | merged
            elif name.value in own:
                first = self.where(own[name.value][0])
                raise ConfigError(f"{self.where(name)}: {name.value} is given twice (first at {first})")
            else:
                own[name.value] = name, child
        return merged | own

    def _value(self, node: yaml.Node, key: str, depth: int) -> Raw:
        self._visit(node, depth)
        if isinstance(node, yaml.MappingNode):
            pairs = self._pairs(node, depth)
            return {name: self._value(child, key, depth + 1) for name, (_, child) in pairs.items()}
        if isinstance(node, yaml.SequenceNode):
            return [self._value(child, key, depth + 1) for child in node.value]
        try:
            text = expand(node.value)
        except ValueError as error:
            raise ConfigError(f"{self.where(node)}: {key}: {error}") from error
        quoted = isinstance(node, yaml.ScalarNode) and bool(node.style)
        return None if text in _NULLS and not quoted else text

    def _visit(self, node: yaml.Node, depth: int) -> None:
        self.values += 1
        if depth > MAX_DEPTH:
            raise ConfigError(f"{self.where(node)}: nested more than {MAX_DEPTH} levels deep")
        if self.values > MAX_VALUES:
            raise ConfigError(f"{self.name}: its aliases expand to more than {MAX_VALUES:,} values")
        if not node.tag.startswith(_OWN_TAGS) or "python/" in node.tag:
            raise ConfigError(f"{self.where(node)}: the YAML tag {node.tag} is not supported")
