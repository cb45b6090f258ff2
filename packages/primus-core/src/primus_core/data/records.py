"""Records out of JSONL, JSON, CSV, Parquet and Arrow files, one at a time, each with its place."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from primus_core.data.syntax import csv_rows, json_lines, json_values
from primus_core.errors import ConfigError
from primus_core.files import decode_stream, shown

# Is told of the bytes that were read.
type Advance = Callable[[int], None]

_TEXT_FORMATS = {
    ".txt": "text",
    ".md": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
}
_TABLE_FORMATS = {".parquet": "Parquet", ".arrow": "Arrow"}


class Record(NamedTuple):
    place: str
    fields: dict[str, Any]

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self.place}: {problem}")


def format_of(path: Path) -> str | None:
    unzipped = Path(path.name.lower().removesuffix(".gz"))
    return _TABLE_FORMATS.get(path.suffix.lower()) or _TEXT_FORMATS.get(unzipped.suffix)


def read_records(
    path: Path, advance: Advance, forms: Sequence[Sequence[str]], *, only: str | None = None
) -> Iterator[Record]:
    """A CSV's header is the first line that has all the fields of one of `forms`.

    Where a table has the column `only`, its other columns are not read.
    """
    kind, name = format_of(path), shown(path)

    def records(raw: IO[bytes]) -> Iterator[Record]:
        if kind in _TABLE_FORMATS.values():
            for row, fields in enumerate(_table_rows(path, raw, only), 1):
                yield Record(f"{name}: row {row}", fields)
            return
        with open_text(raw) as stream:
            read = json_lines if kind == "jsonl" else json_values
            for line, fields in csv_rows(path, stream, forms) if kind == "csv" else read(path, stream):
                yield Record(f"{name}:{line}", fields)

    return tracked(path, advance, records)


def tracked[Item](
    path: Path, advance: Advance, read: Callable[[IO[bytes]], Iterator[Item]]
) -> Iterator[Item]:
    """What `read` finds in a file, with progress reported and a failure to read explained."""
    with path.open("rb") as raw:
        done = 0
        try:
            for count, item in enumerate(read(raw)):
                yield item
                if count % 64 == 0:
                    advance(raw.tell() - done)
                    done = raw.tell()
        except (OSError, EOFError, UnicodeError, zlib.error) as error:
            raise ConfigError(f"{shown(path)}: cannot read this file: {error}") from error
    advance(path.stat().st_size - done)


@contextmanager
def open_text(raw: IO[bytes]) -> Iterator[IO[str]]:
    stream = decode_stream(raw)
    try:
        yield stream
    finally:
        if not raw.closed:
            stream.detach()  # the caller still needs the file's position


def text_in(record: Record, field: str, value: Any) -> str:
    """`value`, which must be text that a tokenizer can take."""
    if not isinstance(value, str):
        raise record.error(
            f"{field!r} should be text, and is {'null' if value is None else repr(value)[:40]}"
        )
    try:
        value.isascii() or value.encode()
    except UnicodeEncodeError as error:
        half = ascii(value[error.start])
        raise record.error(
            f"{field!r} holds half of a surrogate pair ({half}), which is not a character"
        ) from None
    return value


def _table_rows(path: Path, raw: IO[bytes], only: str | None) -> Iterator[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        if format_of(path) == "Arrow":
            batches = pyarrow.ipc.open_stream(raw)
        else:
            table = pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
            columns = [only] if only in table.schema_arrow.names else None
            batches = table.iter_batches(256, columns=columns, use_threads=False)
        for batch in batches:
            yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise ConfigError(f"{shown(path)}: cannot read this {format_of(path)} file: {error}") from error
