"""From a source's keys in a recipe to its token files, tokenizing raw text on first use."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from treadle.data.cache import cache_folder
from treadle.data.examples.reading import holds_examples
from treadle.data.hub_datasets import discard_download
from treadle.data.inputs import expand_paths, total_bytes
from treadle.data.manifest import find_manifest
from treadle.data.parts import Part, file_parts, hub_part
from treadle.data.prepare import prepare_once, signature
from treadle.data.shard_writer import Encoder
from treadle.data.tables.records import is_table
from treadle.data.token_files import TokenFile, holds_tokens, open_token_files
from treadle.data.token_source import Spans, Text
from treadle.errors import InputError
from treadle.files import json_sha256
from treadle.recipe.data import EXAMPLE_KEYS, Data, SourceSpec
from treadle.text.tokenizer import Tokenizer


def source_files(spec: SourceSpec, data: Data | None = None) -> list[Path]:
    return expand_paths(spec.paths, outside=cache_folder(data.cache_dir if data else None))


def kind_of(spec: SourceSpec, files: Sequence[Path], cache_dir: str | None = None) -> str:
    """Whether a source holds `text`, `tokens` or `examples`."""
    if _names_tokens(spec, files):
        return "tokens"
    tables = [path for path in files if is_table(path)]
    is_told = spec.kind != "auto" or spec.names_columns
    # A tree of source code or documentation has the odd CSV file in it.
    is_tree = 2 * len(tables) < len(files) and 2 * total_bytes(tables) < total_bytes(files)
    if (is_tree and not is_told) or not holds_examples(spec, cache_dir):
        return "text"
    refuse_keys(spec, ["dtype", "field"], "examples")
    return "examples"


def _names_tokens(spec: SourceSpec, files: Sequence[Path]) -> bool:
    if spec.hub and spec.kind == "tokens":
        raise InputError("A hub dataset is read as text. Download token files, and give `path`.")
    return spec.kind == "tokens" or (spec.kind == "auto" and holds_tokens(files))


def refuse_keys(spec: SourceSpec, keys: Sequence[str], holds: str) -> None:
    for key in keys:
        if getattr(spec, key) != SourceSpec.model_fields[key].default:
            raise InputError(f"`{key}` does not apply, as this source holds {holds}. Leave it out.")


def open_text(spec: SourceSpec, data: Data, tokenizer: Tokenizer, vocab_size: int) -> Text:
    """All the tokens of a pinned `spec`, whose ids must lie below `vocab_size`."""
    files = source_files(spec, data)
    eos_id = tokenizer.eos_id if data.eos_id is None else data.eos_id
    if _names_tokens(spec, files):
        return open_tokens(spec, files, tokenizer, vocab_size, eos_id)
    refuse_keys(spec, ["dtype", *EXAMPLE_KEYS], "raw text")
    parts, encoder, folder = _raw_work(spec, files, data, tokenizer)
    is_new = find_manifest(folder) is None
    prepare_once(parts, encoder, folder)
    if is_new and spec.hub:
        discard_download(spec, data.cache_dir)
    return Text.whole(open_token_files(sorted(folder.glob("*.bin")), vocab_size), eos_id)


def _raw_work(
    spec: SourceSpec, files: Sequence[Path], data: Data, tokenizer: Tokenizer
) -> tuple[list[Part], Encoder, Path]:
    encoder = Encoder.of(tokenizer, bos=bool(data.bos), eos=data.eos, eos_id=data.eos_id)
    parts = (
        [hub_part(spec, data.cache_dir)] if spec.hub else file_parts(files, spec.field, spec.limit)
    )
    # Unlike the time of modification, this one cannot be set back by the program that writes.
    changed = [path.stat().st_ctime_ns for path in files]
    name = json_sha256([signature(parts, encoder), changed])[:24]
    return parts, encoder, cache_folder(data.cache_dir) / name


def open_tokens(
    spec: SourceSpec,
    files: Sequence[Path],
    tokenizer: Tokenizer | None,
    vocab_size: int | None,
    eos_id: int | None,
) -> Text:
    refuse_keys(spec, ["field", *EXAMPLE_KEYS], "token files")
    opened = open_token_files(files, vocab_size, spec.dtype, named=spec.kind == "tokens")
    if not opened:
        raise InputError(f"{spec.paths[0]} holds no tokens.")
    for file in opened:
        made_by = file.manifest and file.manifest.tokenizer_fingerprint
        if tokenizer and made_by and made_by != tokenizer.fingerprint:
            raise InputError(
                f"{file.path.parent} was prepared with another tokenizer. Use the one in its "
                "folder `tokenizer`, or prepare the text again."
            )
    text = Text.whole(opened, eos_id)
    return replace(text, spans=_first_documents(opened, spec.limit)) if spec.limit else text


def _first_documents(files: Sequence[TokenFile], count: int) -> Spans:
    spans = []
    for number, file in enumerate(files):
        if file.index is None:
            raise InputError(f"`limit` counts documents, and {file.path} has no index of them.")
        if count > 0:
            spans.append((number, 0, file.index.document_start(count)))
        count -= file.index.documents
    return np.array(spans, np.int64)
