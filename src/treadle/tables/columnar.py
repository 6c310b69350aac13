"""The rows of Parquet and Arrow files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from treadle.errors import InputError
from treadle.tables.features import JsonObject, row_typer
from treadle.tables.json_rows import MAX_DEPTH, is_too_deep
from treadle.tables.text_files import open_bytes

_BATCH_ROWS = 256


def read_parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    with (
        _explained(path, "Parquet"),
        pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file,
    ):
        typed = row_typer(_features(file.schema_arrow))
        for batch in file.iter_batches(_BATCH_ROWS):
            yield from map(typed, _rows(batch))


def read_arrow_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The rows of an Arrow stream, as from `save_to_disk`, or of a Feather file."""
    import pyarrow.ipc

    with _explained(path, "Arrow"), open_bytes(path) as file:
        has_footer = file.read(6) == b"ARROW1"
        file.seek(0)
        if has_footer:
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pyarrow.ipc.open_stream(file)
        typed = row_typer(_features(reader.schema))
        for batch in batches:
            batch.validate(full=True)
            for start in range(0, len(batch), _BATCH_ROWS):
                yield from map(typed, _rows(batch.slice(start, _BATCH_ROWS)))


def _features(schema: Any) -> dict[str, Any]:
    with suppress(KeyError, TypeError, ValueError):  # Only `datasets` writes them.
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return {}


def _rows(batch: Any) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = batch.to_pylist()
    for field in batch.schema:
        if _holds_json(field.type):
            for row in rows:
                row[field.name] = _decoded(row[field.name], field.type)
    return rows


def _is_json(type_: Any) -> bool:
    """The type in which `datasets` saves values of differing shapes, such as messages."""
    return getattr(type_, "extension_name", None) == "arrow.json"


def _holds_json(type_: Any) -> bool:
    return _is_json(type_) or any(_holds_json(type_.field(i).type) for i in range(type_.num_fields))


def _decoded(value: Any, type_: Any) -> Any:
    if isinstance(value, str) and _is_json(type_):
        if is_too_deep(parsed := json.loads(value, object_hook=JsonObject)):
            raise ValueError(f"its JSON is nested more than {MAX_DEPTH} levels deep")
        return parsed
    if not type_.num_fields:
        return value
    if isinstance(value, dict):
        return {key: _decoded(item, type_.field(key).type) for key, item in value.items()}
    if isinstance(value, list):
        return [_decoded(item, type_.field(0).type) for item in value]
    return value


@contextmanager
def _explained(path: Path, kind: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (OSError, ValueError, RecursionError, pyarrow.ArrowException) as error:
        raise InputError(
            f"{path} is not a readable {kind} file ({error}). Unpack, copy or save it again."
        ) from error
