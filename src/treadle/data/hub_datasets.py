"""Datasets on the Hugging Face hub, read through the `datasets` package."""

import hashlib
import re
import shutil
from array import array
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from treadle.cache import token_cache
from treadle.data.memos import remembered
from treadle.data.preparing.documents import name_other_fields, record_text
from treadle.data.tokens.kept_rows import Rows, kept_rows
from treadle.errors import InputError, TreadleError
from treadle.extras import require
from treadle.files import json_sha256
from treadle.hub import is_hub_id, no_such_folder, raise_if_busy, retried
from treadle.recipe.data import SourceSpec
from treadle.tables.features import row_typer


def pin(spec: SourceSpec) -> SourceSpec:
    """`spec` with its revision as a commit. One that has a commit needs no network.

    A local folder that is laid out as a hub dataset has no commits, and stays as it is.
    """
    if not spec.hub or re.fullmatch(r"[0-9a-f]{40}", spec.revision or ""):
        return spec
    if Path(spec.hub).is_dir():
        if spec.revision:
            raise InputError(f"{spec.hub} is a local folder, which has no revision. Leave it out.")
        return spec
    if is_hub_id(spec.hub) and Path(spec.hub).parent.is_dir():
        raise InputError(
            f"{no_such_folder(spec.hub)} If the hub's dataset of that name is meant, work in "
            "another folder, or give its commit as `revision`."
        )
    from huggingface_hub import HfApi

    with _explained(spec):
        commit = retried(
            partial(HfApi().dataset_info, spec.hub, revision=spec.revision, timeout=60)
        ).sha
    return spec.model_copy(update={"revision": commit})


def read_hub_records(spec: SourceSpec, cache_dir: str | None = None) -> Generator[dict[str, Any]]:
    """All the records. Those of a commit are downloaded once, file by file."""
    return _Dataset(pin(spec), cache_dir).records()


def hub_columns(spec: SourceSpec, cache_dir: str | None) -> list[str]:
    """The columns of the first record."""
    dataset = _Dataset(pin(spec), cache_dir)

    def look() -> list[str]:
        with closing(dataset.records()) as records:
            return list(next(records, {}))

    return remembered(["columns", dataset.key], look, cache_dir) if dataset.folder else look()


def read_hub_texts(spec: SourceSpec, cache_dir: str | None) -> Iterator[str]:
    with closing(read_hub_records(spec, cache_dir)) as records:
        for number, record in enumerate(records, 1):
            try:
                text = record_text(record, spec.field)
            except ValueError as error:
                raise InputError(f"{spec.hub}, row {number}: {error}") from error
            if number == 1:
                name_other_fields(record, spec.field)
            yield text


def discard_download(spec: SourceSpec, cache_dir: str | None) -> None:
    """Free the space that the records of a pinned `spec` take, once they are tokens."""
    if folder := _Dataset(spec, cache_dir).folder:
        shutil.rmtree(folder, ignore_errors=True)


class _Dataset:
    """The split of a pinned `spec`, in each configuration that it names."""

    def __init__(self, spec: SourceSpec, cache_dir: str | None) -> None:
        self.spec, self.cache_dir = spec, cache_dir
        self.key = json_sha256([spec.hub, spec.revision, spec.config, spec.split or "train"])
        # A local folder has no commit, so nothing would say that a copy is still right.
        self.folder = token_cache(cache_dir) / "hub" / self.key if spec.revision else None
        self._builders: dict[str | None, tuple[Any, dict[str, list[str]]]] = {}

    def records(self) -> Generator[dict[str, Any]]:
        """A record that an earlier configuration has too is left out."""
        earlier = np.zeros(0, np.uint64)
        for config, urls in self._files:
            keys = array("Q")
            for url in urls:
                with closing(self._file_records(config, url)) as records:
                    if len(self._files) == 1:
                        yield from records
                        continue
                    for record in records:
                        digest = hashlib.sha256(repr(sorted(record.items())).encode()).digest()
                        key = np.frombuffer(digest, np.uint64)[0]
                        if earlier.searchsorted(key) == earlier.searchsorted(key, "right"):
                            keys.append(key)
                            yield record
            earlier = np.union1d(earlier, np.array(keys, np.uint64))

    @cached_property
    def _files(self) -> list[tuple[str | None, list[str]]]:
        """Each configuration, with those of its files that no earlier one has."""
        if self.folder is None:
            return self._list_files()
        return remembered(["files", self.key], self._list_files, self.cache_dir)

    def _list_files(self) -> list[tuple[str | None, list[str]]]:
        require("datasets", extra="datasets", purpose=f"The hub dataset {self.spec.hub}")
        import datasets

        spec = self.spec
        with _explained(spec):
            configs = [spec.config]
            if spec.config == "all":
                ask = partial(datasets.get_dataset_config_names, spec.hub, revision=spec.revision)
                names = retried(ask)
                configs = ["all"] if "all" in names else sorted(names)
            listed, seen = [], set[str]()
            for config in configs:
                urls = _split_files(self._builder(config)[1], spec.split or "train")
                listed.append((config, [url for url in urls if url not in seen]))
                seen.update(urls)
            return [(config, urls) for config, urls in listed if urls]

    def _builder(self, config: str | None) -> tuple[Any, dict[str, list[str]]]:
        """The reader of a configuration, and the files of each split."""
        require("datasets", extra="datasets", purpose=f"The hub dataset {self.spec.hub}")
        import datasets

        if config not in self._builders:
            hub, revision = self.spec.hub, self.spec.revision
            builder = retried(lambda: datasets.load_dataset_builder(hub, config, revision=revision))
            if not builder.config.data_files:  # `datasets` fell back on a cache of its own.
                raise ConnectionError("the hub did not list its files")
            self._builders[config] = builder, builder.config.data_files
        return self._builders[config]

    def _file_records(self, config: str | None, url: str) -> Rows:
        stream = partial(self._stream, config, url)
        name = json_sha256(["features and rows", url])
        with closing(kept_rows(self.folder / name, stream) if self.folder else stream()) as rows:
            yield from map(row_typer(next(rows)), rows)

    def _stream(self, config: str | None, url: str) -> Rows:
        """The file's features, and then its records."""

        def start(builder: Any) -> Iterator[dict[str, Any]]:
            builder.config.data_files = {"train": [url]}
            dataset = builder.as_streaming_dataset("train")
            features = dataset.features.to_dict() if dataset.features else {}
            records = iter(dataset)
            return chain([features, *islice(records, 1)], records)

        with _explained(self.spec):
            # Once a file is open, the clients themselves retry each read.
            yield from retried(partial(start, self._builder(config)[0]))


def _split_files(splits: dict[str, list[str]], split: str) -> list[str]:
    """The files of a split. As in `datasets`, it may be `train+test` or `all`."""
    names = [name.strip() for name in split.split("+")]
    if split == "all":
        names = list(splits)
    if not splits.keys() >= set(names):
        raise ValueError(f"it has no split '{split}', only {', '.join(map(str, splits))}")
    return [str(url) for name in names for url in splits[name]]


@contextmanager
def _explained(spec: SourceSpec) -> Iterator[None]:
    try:
        yield
    except TreadleError:
        raise
    except Exception as error:  # These clients raise their HTTP library's errors too.
        raise_if_busy(error)
        reason = " ".join(str(error).split())[:300]
        raise InputError(
            f"Cannot read the hub dataset '{spec.hub}' ({reason}). Check its name, config, split "
            "and revision. Without a network, name the commit that is cached as `revision`."
            + ("" if Path(spec.hub or "").is_dir() else " There is no folder of that name either.")
        ) from error
