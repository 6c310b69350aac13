"""The records of a source, from its files or from the hub."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

from treadle.data.hub_datasets import hub_columns, read_hub_records
from treadle.data.inputs import expand_paths
from treadle.data.tables.headers import HeaderTest
from treadle.data.tables.records import (
    SPREADSHEET_SUFFIXES,
    Record,
    is_table,
    iter_records,
    table_suffix,
)
from treadle.errors import InputError
from treadle.recipe.data import SourceSpec


def source_tables(
    spec: SourceSpec, cache_dir: str | None, is_header: HeaderTest
) -> Iterator[tuple[str, Iterator[Record]]]:
    """The name and the records of each file, or of the hub dataset."""
    if spec.hub:
        with closing(read_hub_records(spec, cache_dir)) as rows:
            # From 0, as the hub's viewer counts.
            yield spec.hub, (Record(row, spec.hub, number) for number, row in enumerate(rows))
        return
    for path in _tables(spec) or expand_paths(spec.paths):
        yield str(path), iter_records(path, is_header)


def first_columns(spec: SourceSpec, cache_dir: str | None, is_header: HeaderTest) -> list[str]:
    """The columns of a source's first records. Plain text has none."""
    if spec.hub:
        return hub_columns(spec, cache_dir)
    for path in _tables(spec)[:1]:
        try:
            records = list(islice(iter_records(path, is_header), 3))
        except InputError:
            break  # Whichever reader gets the file will report the fault.
        return list(dict.fromkeys(column for record in records for column in record.values))
    return []


def is_spreadsheet(spec: SourceSpec) -> bool:
    return any(table_suffix(path) in SPREADSHEET_SUFFIXES for path in _tables(spec)[:1])


def _tables(spec: SourceSpec) -> list[Path]:
    return [path for path in expand_paths(spec.paths) if is_table(path)]
