"""The records of a source, from its files or from the hub."""

from collections.abc import Iterator
from contextlib import closing, suppress

from treadle.cache import token_cache
from treadle.data.hub_datasets import hub_columns, read_hub_records
from treadle.data.survey import Survey, survey
from treadle.errors import InputError
from treadle.recipe.data import SourceSpec
from treadle.tables.formats import SPREADSHEETS, ReadOptions
from treadle.tables.headers import HeaderTest
from treadle.tables.records import Record, first_records, iter_records


def survey_source(spec: SourceSpec, cache_dir: str | None = None) -> Survey:
    """The files of a source that has a `path`."""
    outside = token_cache(cache_dir)
    return survey(spec.paths, ReadOptions.of(spec), outside=outside, cache_dir=cache_dir)


def source_tables(
    spec: SourceSpec, cache_dir: str | None, is_header: HeaderTest, *, notes_repeats: bool = False
) -> Iterator[tuple[str, Iterator[Record]]]:
    """The name and the records of each file, or of the hub dataset."""
    if spec.hub:
        with closing(read_hub_records(spec, cache_dir)) as rows:
            # From 0, as the hub's viewer counts.
            yield spec.hub, (Record(row, spec.hub, number) for number, row in enumerate(rows))
        return
    found = survey_source(spec, cache_dir)
    for path in found.as_examples():
        yield str(path), iter_records(path, is_header, found.options, notes_repeats=notes_repeats)


def first_columns(spec: SourceSpec, cache_dir: str | None, is_header: HeaderTest) -> list[str]:
    """The columns of a source's first records. Plain text has none."""
    if spec.hub:
        return hub_columns(spec, cache_dir)
    found = survey_source(spec, cache_dir)
    if (table := found.first_table) is None:
        return []
    for count in (3, 1):
        with suppress(InputError):  # Whichever reader gets the file will report the fault.
            records = first_records(table.path, is_header, found.options, count)
            return list(dict.fromkeys(column for record in records for column in record.values))
    return []


def is_spreadsheet(spec: SourceSpec, cache_dir: str | None = None) -> bool:
    table = None if spec.hub else survey_source(spec, cache_dir).first_table
    return table is not None and table.format in SPREADSHEETS
