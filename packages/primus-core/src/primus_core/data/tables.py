"""The rows of Parquet and Arrow files, as the records that were stored in them."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from primus_core.errors import ConfigError
from primus_core.files import decompress, shown

_ROWS = 256

type Restore = Callable[[Any], Any]


def table_rows(path: Path, raw: IO[bytes], kind: str, only: str | None) -> Iterator[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    with ExitStack() as stack:
        if (unpacked := decompress(raw)) is not raw:  # these formats are read out of order
            raw = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(unpacked, raw)
            raw.seek(0)
        try:
            if kind == "Arrow":
                batches = _arrow_batches(raw)
            else:
                table = pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
                columns = [only] if only in table.schema_arrow.names else None
                batches = table.iter_batches(_ROWS, columns=columns, use_threads=False)
            for batch in batches:
                restore = {each.name: how for each in batch.schema if (how := _restorer(each.type))}
                for start in range(0, len(batch), _ROWS):
                    for row in batch.slice(start, _ROWS).to_pylist():
                        yield (
                            row | {name: how(row[name]) for name, how in restore.items()} if restore else row
                        )
        except (pyarrow.ArrowException, json.JSONDecodeError) as error:
            raise ConfigError(f"{shown(path)}: cannot read this {kind} file: {error}") from error


def _arrow_batches(raw: IO[bytes]) -> Iterator[Any]:
    """`datasets` writes Arrow's stream format, and Feather is its file format."""
    import pyarrow

    is_file = raw.read(6) == b"ARROW1"
    raw.seek(0)
    if is_file:
        file = pyarrow.ipc.open_file(raw)
        yield from map(file.get_batch, range(file.num_record_batches))
    else:
        yield from pyarrow.ipc.open_stream(raw)


def _restorer(kind: Any) -> Restore | None:
    """How to undo what storing did to values of this type, if it did anything.

    A struct has the keys of every object in its column, so a null in it is a key that this object lacked.
    """
    from pyarrow import types

    how: Restore
    if getattr(kind, "extension_name", None) == "arrow.json":
        how = json.loads
    elif types.is_struct(kind):
        inner = {each.name: _restorer(each.type) or _same for each in kind}
        how = lambda value: {name: inner[name](item) for name, item in value.items() if item is not None}  # noqa: E731
    elif types.is_map(kind):
        mapped = _restorer(kind.item_type) or _same
        how = lambda value: {name: mapped(item) for name, item in value}  # noqa: E731
    elif hasattr(kind, "value_field") and (listed := _restorer(kind.value_type)):
        how = lambda value: [listed(item) for item in value]  # noqa: E731
    else:
        return None
    return lambda value: None if value is None else how(value)


def _same(value: Any) -> Any:
    return value
