"""From a source's keys in a recipe to its token files, tokenizing raw text on first use."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from treadle.cache import token_cache
from treadle.data.examples.reading import holds_examples
from treadle.data.hub_datasets import discard_download
from treadle.data.inputs import expand_paths, total_bytes
from treadle.data.preparing.documents import text_files
from treadle.data.preparing.input_groups import InputGroup, file_parts, hub_part
from treadle.data.preparing.prepare import is_made_from, prepare_once, signature
from treadle.data.preparing.shard_writer import Encoder
from treadle.data.source_records import survey_source
from treadle.data.survey import Survey
from treadle.data.tokens.manifest import MANIFEST, TOKENIZER, Manifest, check_shards, find_manifest
from treadle.data.tokens.token_files import TOKEN_SUFFIXES, TokenFile, open_token_files
from treadle.data.tokens.token_source import Spans, Text
from treadle.errors import InputError
from treadle.files import json_sha256
from treadle.recipe.data import EXAMPLE_KEYS, Data, SourceSpec
from treadle.tables.remarks import collected, remark, some_of
from treadle.text.tokenizer import Tokenizer, load_tokenizer


def source_files(spec: SourceSpec, cache_dir: str | None = None) -> list[Path]:
    """Every file that a source names, be it data or not."""
    return expand_paths(spec.paths, outside=token_cache(cache_dir))


def kind_of(spec: SourceSpec, cache_dir: str | None = None) -> str:
    """Whether a source holds `text`, `tokens` or `examples`."""
    if spec.kind == "tokens":
        if spec.hub:
            raise InputError(
                "A hub dataset is read as text. Download token files, and give `path`."
            )
        source_files(spec, cache_dir)
        return "tokens"
    if not spec.hub and spec.kind == "auto":
        found = survey_source(spec, cache_dir)
        if found.holds_tokens:
            return "tokens"
        if _is_mostly_prose(found) and not spec.names_columns:
            return "text"
    if not holds_examples(spec, cache_dir):
        return "text"
    refuse_keys(spec, ["dtype", "field"], "examples")
    return "examples"


def _is_mostly_prose(found: Survey) -> bool:
    """A tree of source code or documentation has the odd CSV file in it."""
    tables = [file.path for file in found.files if file.is_table]
    prose = [file.path for file in found.files if file.is_prose]
    return len(tables) < len(prose) and total_bytes(tables) < total_bytes(prose)


def refuse_keys(spec: SourceSpec, keys: Sequence[str], holds: str) -> None:
    for key in keys:
        if key == "loss_on" and spec.loss_on == "completions":  # As in TRL, all of a text counts.
            continue
        if getattr(spec, key) != SourceSpec.model_fields[key].default:
            raise InputError(f"`{key}` does not apply, as this source holds {holds}. Leave it out.")


def open_text(
    spec: SourceSpec, data: Data, tokenizer: Tokenizer, vocab_size: int, holds: str
) -> Text:
    """All the tokens of a pinned `spec`, whose ids must lie below `vocab_size`."""
    eos_id = tokenizer.eos_id if data.eos_id is None else data.eos_id
    if holds == "tokens":
        return open_tokens(spec, tokenizer, vocab_size, eos_id, data.cache_dir)
    parts = text_parts(spec, data.cache_dir)
    encoder = Encoder.of(tokenizer, bos=bool(data.bos), eos=data.eos, eos_id=data.eos_id)
    name = json_sha256([signature(parts, encoder), tokenizer.cache_key])[:24]
    folder = token_cache(data.cache_dir) / name
    is_new = find_manifest(folder) is None
    prepare_once(parts, encoder, folder, data.cache_dir)
    if is_new and spec.hub:
        discard_download(spec, data.cache_dir)
    opened = open_token_files(sorted(folder.glob("*.bin")), vocab_size)
    return replace(Text.whole(opened, eos_id), origins=[f for part in parts for f in part.files])


def text_parts(spec: SourceSpec, cache_dir: str | None = None) -> list[InputGroup]:
    refuse_keys(spec, ["dtype", *EXAMPLE_KEYS], "raw text")
    if spec.hub:
        return [hub_part(spec, cache_dir)]
    found = survey_source(spec, cache_dir)
    files = text_files(found, told=spec.kind == "text")
    return file_parts(files, found.options, spec.limit, cache_dir)


def open_tokens(
    spec: SourceSpec,
    tokenizer: Tokenizer | None,
    vocab_size: int | None,
    eos_id: int | None,
    cache_dir: str | None = None,
) -> Text:
    refuse_keys(spec, ["field", "encoding", "sheet", *EXAMPLE_KEYS], "token files")
    files = source_files(spec, cache_dir)
    opened = open_token_files(files, vocab_size, spec.dtype, named=spec.kind == "tokens")
    if not opened:
        raise InputError(f"{spec.paths[0]} holds no tokens.")
    prepared = {file.path.parent: file.manifest for file in opened if file.manifest}
    if spec.kind == "auto":
        _refuse_text(survey_source(spec, cache_dir), prepared, cache_dir)
    if opened[0].path.suffix in TOKEN_SUFFIXES:
        _name_the_rest(spec, files, list(prepared))
    paths = {file.path for file in opened}
    for folder, manifest in prepared.items():
        if tokenizer and not _can_read(tokenizer, folder, manifest.tokenizer_fingerprint):
            raise InputError(
                f"{folder} was prepared with another tokenizer. Use the one in its "
                "folder `tokenizer`, or prepare the text again."
            )
        used = (shard for shard in manifest.shards if folder / f"{shard.name}.bin" in paths)
        check_shards(folder, used, cache_dir)
        for message in manifest.remarks or ():
            remark(message)
    text = Text.whole(opened, eos_id)
    return replace(text, spans=_first_documents(opened, spec.limit)) if spec.limit else text


def _can_read(tokenizer: Tokenizer, folder: Path, made_by: str) -> bool:
    if made_by == tokenizer.fingerprint:
        return True
    earlier = load_tokenizer(folder / TOKENIZER).less_placeholders(tokenizer.vocab_size)
    if not tokenizer.extends(earlier):
        return False
    added = tokenizer.added_from(earlier.vocab_size)
    if missed := [text for text in added if text not in tokenizer.special_tokens]:
        remark(f"{folder} holds {some_of(missed)} as ordinary text. Prepare it again for tokens.")
    return True


def _refuse_text(found: Survey, prepared: dict[Path, Manifest], cache_dir: str | None) -> None:
    """Refuse text beside token files, unless they were prepared from it."""
    text = found.text_beside_tokens()
    if not text:
        return
    with suppress(InputError), collected():
        parts = file_parts(text_files(found.without_tokens()), found.options, None, cache_dir)
        if any(is_made_from(folder, manifest, parts) for folder, manifest in prepared.items()):
            return
    raise InputError(
        f"{found.name} holds both token files and other data, such as "
        f"{some_of((file.path for file in text), 3)}. Name each as a source of its own, or "
        "only the token files, with a glob."
    )


def _name_the_rest(spec: SourceSpec, files: Sequence[Path], prepared: Sequence[Path]) -> None:
    own = {folder / name for folder in prepared for name in (MANIFEST, TOKENIZER)}
    others = (path for path in files if path.suffix not in (*TOKEN_SUFFIXES, ".keys"))
    if rest := [path for path in others if own.isdisjoint((path, path.parent))]:
        remark(f"Not read in {some_of(spec.paths, 3)} (not tokens): {some_of(rest)}.")


def _first_documents(files: Sequence[TokenFile], count: int) -> Spans:
    spans = []
    for number, file in enumerate(files):
        if file.index is None:
            raise InputError(f"`limit` counts documents, and {file.path} has no index of them.")
        if count > 0:
            spans.append((number, 0, file.index.document_start(count)))
        count -= file.index.documents
    return np.array(spans, np.int64)
