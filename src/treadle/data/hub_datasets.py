"""Datasets on the Hugging Face hub, read through the `datasets` package."""

import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from treadle.data.documents import record_text
from treadle.errors import InputError
from treadle.extras import require
from treadle.hub import is_hub_id, no_such_folder
from treadle.recipe.data import SourceSpec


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
        commit = HfApi().dataset_info(spec.hub, revision=spec.revision, timeout=60).sha
    return spec.model_copy(update={"revision": commit})


def read_hub_records(spec: SourceSpec) -> Generator[dict[str, Any]]:
    """All the records, streamed. `pin(spec)` first tells which commit they are from."""
    require("datasets", extra="datasets", purpose=f"The hub dataset {spec.hub}")
    import datasets

    revision = pin(spec).revision
    with _explained(spec):
        configs = [spec.config]
        if spec.config == "all":
            names = datasets.get_dataset_config_names(spec.hub, revision=revision)
            configs = ["all"] if "all" in names else sorted(names)
        for config in configs:
            yield from datasets.load_dataset(
                spec.hub, config, split=spec.split or "train", revision=revision, streaming=True
            )


def read_hub_texts(spec: SourceSpec) -> Iterator[str]:
    for number, record in enumerate(read_hub_records(spec), 1):
        try:
            yield record_text(record, spec.field)
        except ValueError as error:
            raise InputError(f"{spec.hub}, row {number}: {error}") from error


@contextmanager
def _explained(spec: SourceSpec) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # These clients raise their HTTP library's errors too.
        reason = " ".join(str(error).split())[:300]
        raise InputError(
            f"Cannot read the hub dataset '{spec.hub}' ({reason}). Check its name, config, split "
            "and revision. Without a network, name the commit that is cached as `revision`."
            + ("" if Path(spec.hub or "").is_dir() else " There is no folder of that name either.")
        ) from error
