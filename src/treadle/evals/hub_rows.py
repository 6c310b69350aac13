"""Benchmarks from the hub, kept in the cache so that a job without a network can score them."""

import json
from pathlib import Path
from typing import Any

from treadle.cache import token_cache
from treadle.data.hub_datasets import pin, read_hub_records
from treadle.errors import InputError
from treadle.files import json_sha256, read_manifest, write_json
from treadle.recipe.data import SourceSpec

CACHE_FORMAT = 1


def pin_or_recall(source: SourceSpec) -> SourceSpec:
    """`source` at the hub's commit, or without a network at the one that was last seen."""
    memo = _cached(source, "commit")
    try:
        pinned = pin(source)
    except InputError:
        if not memo.exists():
            raise
        return source.model_copy(update={"revision": read_manifest(memo, CACHE_FORMAT)["commit"]})
    if pinned.revision != source.revision:
        _store(memo, commit=pinned.revision)
    return pinned


def cached_hub_rows(source: SourceSpec) -> list[dict[str, Any]]:
    """The rows of a pinned source."""
    path = _cached(source, "rows")
    if path.exists():
        return list(read_manifest(path, CACHE_FORMAT)["rows"])
    rows: list[dict[str, Any]] = json.loads(json.dumps(list(read_hub_records(source)), default=str))
    if source.revision:  # Otherwise it is a local folder, which may change.
        _store(path, rows=rows)
    return rows


def _cached(source: SourceSpec, kind: str) -> Path:
    key = json_sha256([source.hub, source.config, source.split, source.revision])
    return token_cache(None) / "benchmarks" / f"{key[:32]}-{kind}.json"


def _store(path: Path, **content: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, {"format_version": CACHE_FORMAT, **content})
