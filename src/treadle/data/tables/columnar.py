"""The rows of Parquet and Arrow files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from treadle.data.text_files import open_bytes
from treadle.errors import InputError

_BATCH_ROWS = 256


def read_parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    with (
        _explained(path, "Parquet"),
        pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file,
    ):
        for batch in file.iter_batches(_BATCH_ROWS):
            yield from batch.to_pylist()


def read_arrow_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Of a stream, as `save_to_disk` writes it, or of a file with a footer, as Feather is."""
    import pyarrow.ipc

    with _explained(path, "Arrow"), open_bytes(path) as file:
        has_footer = file.read(6) == b"ARROW1"
        file.seek(0)
        if has_footer:
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(file)
        for batch in batches:
            batch.validate(full=True)
            for start in range(0, len(batch), _BATCH_ROWS):
                yield from batch.slice(start, _BATCH_ROWS).to_pylist()


@contextmanager
def _explained(path: Path, kind: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise InputError(
            f"{path} is not a readable {kind} file ({error}). Unpack, copy or save it again."
        ) from error
