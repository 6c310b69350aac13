"""A plug-in's source. Its records are cached as JSONL, and then read like any other file."""

from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

from treadle.cache import token_cache
from treadle.data.inputs import expand_paths, file_stamps
from treadle.errors import InputError
from treadle.files import atomic_file, json_sha256, to_json
from treadle.locks import folder_lock
from treadle.plugins.choosing import chosen_class
from treadle.plugins.registry import require_offer
from treadle.recipe.data import Data, SourceSpec


class Source:
    """The base of a plug-in's source."""

    plugin_kind: ClassVar[str] = "source"
    options: Any

    def records(self, files: list[Path]) -> Iterable[str | Mapping[str, Any]]:
        """Texts, or rows as a JSONL file holds them. `files` are those that `path` names.

        They must follow from the options and the files alone.
        """
        raise NotImplementedError


def with_records_written(data: Data) -> Data:
    """`data`, with a file in place of each source of a plug-in."""

    def as_file(spec: SourceSpec | None) -> SourceSpec | None:
        if spec is None or not spec.plugin_name:
            return spec
        kept = {key: getattr(spec, key) for key in SourceSpec.model_fields}
        written = {"kind": "auto", "path": str(_records_file(spec, data.cache_dir))}
        return SourceSpec.model_validate(kept | written | dict.fromkeys(spec.built_in_keys))

    return data.model_copy(
        update={
            "sources": {name: as_file(spec) for name, spec in data.sources.items()},
            "withhold": {name: as_file(spec) for name, spec in data.withhold.items()},
            "validation": as_file(data.validation),
            "validation_sets": {name: as_file(spec) for name, spec in data.validation_sets.items()},
            "test": as_file(data.test),
        }
    )


def _records_file(spec: SourceSpec, cache_dir: str | None) -> Path:
    source: Source = chosen_class("source", spec)()
    files = expand_paths(spec.paths, outside=token_cache(cache_dir)) if spec.paths else []
    made_from = [
        require_offer("source", spec.kind).plugin.sha256,
        spec.kind,
        source.options.model_dump(mode="json"),
        spec.limit,
        file_stamps(files),
    ]
    folder = token_cache(cache_dir) / f"records-{json_sha256(made_from)[:24]}"
    path = folder / "records.jsonl"
    if not path.exists():  # Then a cache that cannot be written serves too.
        with folder_lock(folder, wait=True):
            if not path.exists():
                _write(islice(source.records(files), spec.limit), path, spec.kind)
    return path


def _write(records: Iterable[Any], path: Path, name: str) -> None:
    with atomic_file(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        for record in records:
            if not isinstance(record, str | Mapping):
                raise InputError(
                    f"The source '{name}' gave a {type(record).__name__}, not a text or a dict."
                )
            file.write(
                to_json({"text": record} if isinstance(record, str) else dict(record)) + "\n"
            )
