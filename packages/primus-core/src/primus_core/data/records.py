"""Records out of JSONL, JSON, CSV, Parquet and Arrow files, one at a time, each with its place."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from primus_core.data.delimited import Header, csv_rows
from primus_core.data.syntax import json_lines, json_values
from primus_core.data.tables import table_rows
from primus_core.errors import ConfigError
from primus_core.files import decode_stream, reading, shown

# Is told of the bytes that were read.
type Advance = Callable[[int], None]

_FORMATS = {
    **dict.fromkeys((".txt", ".md"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "Parquet",
    **dict.fromkeys((".arrow", ".feather"), "Arrow"),
}
_COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
FORMATS = f"{', '.join(_FORMATS)} (each also as {', '.join(_COMPRESSED)}), or Megatron's .bin and .idx"


class Record(NamedTuple):
    place: str
    fields: dict[str, Any]

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self.place}: {problem}")

    def has(self, field: str) -> bool:
        """Tables give every record every column, so an empty one is a field that the record lacks."""
        return field in self.fields and self.fields[field] not in (None, "", [], {}, "[]", "{}")

    def text(self, field: str) -> str:
        return text_in(self, field, self.fields.get(field))

    def parsed(self, field: str) -> Any:
        """A list or an object, which a CSV holds as JSON."""
        return json_in(self, repr(field), self.fields[field])

    def listed(self, field: str) -> list[Any]:
        value = self.parsed(field) if self.has(field) else []
        if not isinstance(value, list):
            raise self.error(f"{field!r} should be a list, and is {repr(value)[:40]}")
        return value


def format_of(path: Path) -> str | None:
    if path.suffix == ".idx":
        return "tokens"
    name = Path(path.name.lower())
    return _FORMATS.get((name.with_suffix("") if name.suffix in _COMPRESSED else name).suffix)


def read_records(
    path: Path, advance: Advance, header: Header, *, only: str | None = None
) -> Iterator[Record]:
    """Where a table has the column `only`, its other columns are not read."""
    kind, name = format_of(path), shown(path)

    def records(raw: IO[bytes]) -> Iterator[Record]:
        if kind in ("Parquet", "Arrow"):
            for row, fields in enumerate(table_rows(path, raw, kind, only), 1):
                yield Record(f"{name}: row {row}", fields)
            return
        if kind in ("csv", "tsv"):
            found = csv_rows(path, raw, header, tabs_first=kind == "tsv")
        else:
            found = (json_lines if kind == "jsonl" else json_values)(path, decode_stream(raw))
        for line, fields in found:
            yield Record(f"{name}:{line}", fields)

    return tracked(path, advance, records)


def tracked[Item](
    path: Path, advance: Advance, read: Callable[[IO[bytes]], Iterator[Item]]
) -> Iterator[Item]:
    """What `read` finds in a file, with progress reported."""
    with reading(path) as raw:
        done = 0
        for count, item in enumerate(read(raw)):
            yield item
            if count % 64 == 0 and not raw.closed:
                advance(raw.tell() - done)
                done = raw.tell()
        advance(path.stat().st_size - done)


def text_in(record: Record, field: str, value: Any) -> str:
    """`value` as text that a tokenizer can take. Null and numbers read as they would from a CSV."""
    if not isinstance(value, str):
        if not isinstance(value, int | float | None):
            raise record.error(f"{field!r} should be text, and is {repr(value)[:40]}")
        # pandas writes a missing value as NaN, which alone is unequal to itself.
        return "" if value is None or value != value else json.dumps(value)
    try:
        value.isascii() or value.encode()
    except UnicodeEncodeError as error:
        half = ascii(value[error.start])
        raise record.error(
            f"{field!r} holds half of a surrogate pair ({half}), which is not a character"
        ) from None
    return value


def json_in(record: Record, what: str, value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        how = " Write it with json.dumps, not as Python prints it." if value.startswith(("[{'", "{'")) else ""
        raise record.error(f"{what} should hold JSON, and is {value[:40]!r}.{how}") from None
