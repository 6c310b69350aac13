"""Turning raw text into a folder of token files."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from treadle.console import note, short_count
from treadle.data.inputs import Inputs
from treadle.data.preparing.documents import text_files
from treadle.data.preparing.input_groups import InputGroup, file_parts
from treadle.data.preparing.shard_writer import Encoder, write_shard
from treadle.data.splits import refuse_held_out_splits
from treadle.data.survey import survey
from treadle.data.tokens.manifest import (
    MANIFEST,
    PROGRESS,
    TOKENIZER,
    Manifest,
    Shard,
    check_shards,
    find_manifest,
)
from treadle.errors import InputError
from treadle.files import json_sha256, read_json, write_json
from treadle.locks import folder_lock
from treadle.ownership import output_folder, require_free, set_aside
from treadle.tables.formats import ReadOptions
from treadle.tables.remarks import collected, remark
from treadle.text.tokenizer import Tokenizer, load_tokenizer


def choose_bos(bos: bool | None, tokenizer: Tokenizer, out: Path) -> bool:
    """By default as in the folder if it is finished, and else as the tokenizer begins a text."""
    if bos is not None:
        return bos
    manifest = find_manifest(out)
    return manifest.bos_id is not None if manifest else tokenizer.adds_bos


def plan_parts(
    inputs: Inputs, out: Path, options: ReadOptions, limit: int | None
) -> list[InputGroup]:
    if out.is_file():
        raise InputError(f"{out} is a file. Name a folder to write the token files in.")
    inputs = list(inputs)
    found = survey(inputs, options, outside=out)
    if found.holds_tokens:
        raise InputError(f"{found.name} holds token files. Name them in a recipe as they are.")
    refuse_held_out_splits(inputs, found.dataset_files, out)
    return file_parts(text_files(found), options, limit)


def signature(parts: Sequence[InputGroup], encoder: Encoder) -> str:
    """A hash of all that decides the tokens."""
    settings = [encoder.tokenizer.fingerprint, encoder.bos_id, encoder.eos_id]
    return json_sha256([settings, [part.identity() for part in parts]])


def is_made_from(folder: Path, manifest: Manifest, parts: Sequence[InputGroup]) -> bool:
    """Whether a prepared folder holds the text that these parts have now."""
    settings = [manifest.tokenizer_fingerprint, manifest.bos_id, manifest.eos_id]
    written = (folder / MANIFEST).stat().st_mtime_ns
    is_stamped = manifest.remarks is None
    identities = [part.stamped(written) if is_stamped else part.identity() for part in parts]
    return manifest.inputs == json_sha256([settings, identities])


def prepare_parts(
    parts: Sequence[InputGroup], encoder: Encoder, out: Path, shard: tuple[int, int] = (0, 1)
) -> Manifest | None:
    task, tasks = shard
    if tasks < 1 or not 0 <= task <= tasks:
        raise InputError(f"There is no shard {task}/{tasks}. Give I/N, with I from 0 to N - 1.")
    task %= tasks  # Counting from 1 to N covers the same shares.
    if manifest := finished(parts, encoder, out):
        note(f"{out} is already prepared.")
        return manifest
    with folder_lock(out / PROGRESS / f"task-{task}-of-{tasks}"):
        for number, part in enumerate(parts):
            # With more tasks than parts, several read one part and take its shards in turn.
            sharers = range(number % tasks, tasks, len(parts))
            if task in sharers:
                _PartWork(part, number, encoder, out).do(sharers.index(task), len(sharers))
        with folder_lock(out / PROGRESS, wait=True):
            manifest = find_manifest(out) or _finish(parts, encoder, out)
    if manifest and tasks == 1:
        shutil.rmtree(out / PROGRESS, ignore_errors=True)
    return manifest


def finished(
    parts: Sequence[InputGroup], encoder: Encoder, out: Path, cache_dir: str | None = None
) -> Manifest | None:
    """The manifest if this very work is done. A folder that holds other work is refused."""
    manifest = find_manifest(out)
    if manifest is None:
        _refuse_other_work(out, encoder)
        return None
    made_with = manifest.tokenizer_fingerprint, manifest.bos_id, manifest.eos_id
    settings = encoder.tokenizer.fingerprint, encoder.bos_id, encoder.eos_id
    if made_with != settings or not is_made_from(out, manifest, parts):
        raise InputError(
            f"{out} was prepared from other or since changed files, or with other settings. "
            "Choose another folder, or delete this one."
        )
    for shard in manifest.shards:
        if not _is_complete(out, shard, encoder):
            raise InputError(f"{out / shard.name} is missing or cut short. Delete {out} and retry.")
    check_shards(out, manifest.shards, cache_dir)
    for message in manifest.remarks or ():
        remark(message)
    return manifest


def _refuse_other_work(out: Path, encoder: Encoder) -> None:
    names = [MANIFEST, "shard-*", f"{PROGRESS}/*"]
    if not _has_tokenizer(out, encoder):
        names.append(TOKENIZER)
    try:
        require_free(out, names, "a folder of token files")
    except InputError:
        # Asked last, since another task may have started, or even ended, in the meantime.
        if not any(out.glob(f"{PROGRESS}/task-*-of-*")) and find_manifest(out) is None:
            raise


def _has_tokenizer(out: Path, encoder: Encoder) -> bool:
    saved = out / TOKENIZER
    try:
        return saved.is_dir() and load_tokenizer(saved).fingerprint == encoder.tokenizer.fingerprint
    except InputError:
        return False


def _is_complete(out: Path, shard: Shard, encoder: Encoder) -> bool:
    paths = [out / f"{shard.name}{suffix}" for suffix in (".bin", ".idx", ".keys")]
    size = shard.tokens * encoder.dtype.itemsize
    return all(path.is_file() for path in paths) and paths[0].stat().st_size == size


class _PartWork:
    """One part's shards. A receipt for each says that it is written, and from what."""

    def __init__(self, part: InputGroup, number: int, encoder: Encoder, out: Path) -> None:
        self.part, self.encoder, self.out = part, encoder, out
        self.prefix = f"shard-{number:05d}"

    @cached_property
    def signature(self) -> str:
        return signature([self.part], self.encoder)

    def do(self, turn: int, turns: int) -> None:
        if self.shards() is not None:
            return
        with collected() as remarks:
            count = self._write_shards(turn, turns)
        self._write_receipt(f"{self.prefix}-remarks", list(remarks))
        self._write_receipt(self.prefix, count)

    def remarks(self) -> list[str]:
        return list(self._read_receipt(f"{self.prefix}-remarks") or ())

    def _write_shards(self, turn: int, turns: int) -> int:
        count = 0
        for number, passages in self.part.shards():
            count += 1
            if number % turns == turn and self._shard(number) is None:
                name = self._name(number)
                self._receipt(name).unlink(missing_ok=True)
                shard = write_shard(self.out, name, passages, self.encoder)
                self._write_receipt(name, asdict(shard))
                note(f"Tokenized {self.part.name} into {name}: {short_count(shard.tokens)} tokens.")
        return count

    def shards(self) -> list[Shard] | None:
        """All of them, or None while one is missing."""
        count = self._read_receipt(self.prefix)
        shards = [shard for number in range(count or 0) if (shard := self._shard(number))]
        return shards if len(shards) == count else None

    def _name(self, number: int) -> str:
        return f"{self.prefix}-{number:05d}"

    def _shard(self, number: int) -> Shard | None:
        stored = self._read_receipt(self._name(number))
        shard = Shard(**stored) if stored else None
        return shard if shard and _is_complete(self.out, shard, self.encoder) else None

    def _receipt(self, name: str) -> Path:
        return self.out / PROGRESS / f"{name}.json"

    def _write_receipt(self, name: str, value: Any) -> None:
        write_json(self._receipt(name), {self.signature: value})

    def _read_receipt(self, name: str) -> Any:
        path = self._receipt(name)
        return read_json(path).get(self.signature) if path.exists() else None


def _finish(parts: Sequence[InputGroup], encoder: Encoder, out: Path) -> Manifest | None:
    shards: list[Shard] = []
    works = [_PartWork(part, number, encoder, out) for number, part in enumerate(parts)]
    for work in works:
        written = work.shards()
        if written is None:
            return None
        shards += written
    if not shards:
        raise InputError(f"There is no text in {parts[0].name}.")
    names = {shard.name for shard in shards}
    for path in [*filter(_is_shard_file, out.iterdir()), *out.glob(".shard-*.partial")]:
        if path.stem not in names:  # Left by a killed process, or by input that has shrunk.
            path.unlink(missing_ok=True)
    if not _has_tokenizer(out, encoder):
        with output_folder(out / TOKENIZER) as scratch:
            encoder.tokenizer.save(scratch)
    set_aside(out / MANIFEST)
    manifest = Manifest(
        encoder.tokenizer.fingerprint,
        encoder.bos_id,
        encoder.eos_id,
        encoder.dtype.name,
        signature(parts, encoder),
        shards,
        list(dict.fromkeys(message for work in works for message in work.remarks())),
    )
    manifest.write(out)
    for message in manifest.remarks or ():
        remark(message)
    return manifest


def _is_shard_file(path: Path) -> bool:
    return bool(re.fullmatch(r"shard-\d{5,}-\d{5,}\.(bin|idx|keys)", path.name))


def prepare_once(
    parts: Sequence[InputGroup], encoder: Encoder, folder: Path, cache_dir: str | None
) -> None:
    """Of several processes that need the same folder, one prepares it while the others wait."""
    if not finished(parts, encoder, folder, cache_dir):
        with folder_lock(folder, wait=True):
            if not finished(parts, encoder, folder, cache_dir):
                prepare_parts(parts, encoder, folder)
