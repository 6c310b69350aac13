"""Which of a source's files are its data. Each of the others is named, or the source is refused."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from treadle.data.data_files import DataFile, Doubt, look_at
from treadle.data.inputs import Inputs, expand_paths, total_bytes
from treadle.data.notes import SCRIPTS, is_source_tree, set_aside_notes
from treadle.data.splits import held_out_splits
from treadle.data.tokens.manifest import MANIFEST, TOKENIZER
from treadle.data.tokens.token_files import TOKEN_SUFFIXES, holds_tokens
from treadle.errors import InputError
from treadle.tables.formats import (
    DEFAULTS,
    Format,
    ReadOptions,
)
from treadle.tables.remarks import remark, some_of

_OF_TOKENIZERS = re.compile(r"(merges|vocab)\.txt|.*\.(model|vocab|tiktoken|jinja)")
_OF_COPIES = re.compile(r"(\.(gz|zst|zstd|xz|bz2|lz4|bak|orig|old)|~)\Z")
_UNREADABLE = (Format.OTHER_SPREADSHEET, Format.FOREIGN, Format.BINARY)
_ADVICE = {
    Format.STAND_IN: "Fetch the file itself (`git lfs pull`, `dvc pull`, `git annex get`)",
    Format.OTHER_SPREADSHEET: "Save it as one of xlsx and CSV",
    Format.FOREIGN: "Unpack it, or convert it to text, JSONL or Parquet",
    Format.BINARY: "Give text, JSONL or Parquet; if it is text, name its `encoding`",
}


@dataclass(frozen=True)
class Survey:
    """A source's files without its notes, in order. `as_text` and the like say how to read them."""

    name: str
    files: list[DataFile]
    options: ReadOptions
    is_tree: bool
    """Whether it is mostly source code or documentation, with odd files of any kind in it."""
    left_out: dict[Path, str]

    @property
    def paths(self) -> list[Path]:
        return [file.path for file in self.files]

    @property
    def readable(self) -> list[DataFile]:
        return [file for file in self.files if file.is_table or file.is_prose]

    @property
    def first_table(self) -> DataFile | None:
        """The table whose columns tell what the source holds."""
        tables = (file for file in self.files if file.is_table)
        return min(tables, key=lambda file: file.doubt is Doubt.OBJECT, default=None)

    @property
    def holds_tokens(self) -> bool:
        return holds_tokens(self.paths)

    @property
    def dataset_files(self) -> list[Path]:
        """The files that may belong to a split. In a tree of source code, only records of text."""
        files = self.readable
        return [f.path for f in files if not self.is_tree or (f.is_table and not f.doubt)]

    def as_text(self, *, told: bool = False) -> Self:
        """The files, each in the format to read it in. `told` says that all of them are text."""
        if not self.is_tree:
            self._refuse_unreadable()
        readable = self.readable
        if not readable:
            self._refuse_unreadable()
            raise InputError(f"{self.files[0].path} is not text. Give text, JSONL or Parquet.")
        left_out = {f.path: str(f.format) for f in self.files if not (f.is_table or f.is_prose)}
        if not self.is_tree and any(file.is_table and not file.doubt for file in readable):
            left_out |= {file.path: "notes" for file in readable if file.doubt is Doubt.OBJECT}
        kept = [file for file in self.files if left_out.get(file.path) != "notes"]
        doubts = (Doubt.TABLE, Doubt.OBJECT, *([Doubt.SHARD] if self.is_tree else []))
        odd = [file for file in kept if file.doubt in doubts]
        prose = total_bytes(file.path for file in kept if file.is_prose)
        tables = total_bytes(file.path for file in odd if file.doubt is Doubt.TABLE)
        if odd and len(readable) > 1 and (prose > tables or (told and not self.options.field)):
            names = some_of(self._short(file.path) for file in odd)
            remark(
                f"Read as plain text, having no field '{self.options.field or 'text'}': {names}."
            )
            kept = [
                replace(file, format=Format.PROSE) if file.doubt in doubts else file
                for file in kept
            ]
        self._tell(left_out)
        return replace(self, files=kept)

    def as_examples(self) -> list[Path]:
        """The tables. Without any, text files are taken for tables that Excel saved as .txt."""
        self._refuse_unreadable()
        tables = [file.path for file in self.files if file.is_table]
        prose = [file.path for file in self.files if file.is_prose]
        if tables and prose:
            raise InputError(
                f"{self.name} holds both rows of examples ({self._list(tables)}) and plain text "
                f"({self._list(prose)}). Name each as a source of its own, or only one of them."
            )
        if not tables and not prose:
            raise InputError(f"{self.files[0].path} is not text. Give CSV, xlsx, JSON or Parquet.")
        self._tell({f.path: str(f.format) for f in self.files if f.format is Format.MEDIA})
        return tables or prose

    def text_beside_tokens(self) -> list[DataFile]:
        """The files that could be trained on, and that neither describe nor index the tokens."""
        stems = {path.with_suffix("") for path in self.paths if path.suffix in TOKEN_SUFFIXES}
        return [
            file
            for file in self.files
            if file.format not in (Format.MEDIA, Format.BINARY)
            and file.doubt is not Doubt.OBJECT
            and file.path.suffix not in (*SCRIPTS, ".pkl")
            and not _OF_TOKENIZERS.fullmatch(file.path.name)
            and not (file.format is Format.DELIMITED and _first_stem(file.path) in stems)
        ]

    def without_tokens(self) -> Self:
        own = (*TOKEN_SUFFIXES, ".keys")
        return replace(self, files=[file for file in self.files if file.path.suffix not in own])

    def _refuse_unreadable(self) -> None:
        _refuse([file for file in self.files if file.format in _UNREADABLE], len(self.files))

    def _tell(self, more: dict[Path, str]) -> None:
        by_reason = defaultdict(list)
        for path, reason in (self.left_out | more).items():
            by_reason[reason].append(path)
        for reason, paths in by_reason.items():
            remark(f"Not read in {self.name} ({reason}): {self._list(paths)}.")
        if splits := held_out_splits(self.dataset_files):
            remark(f"{self.name} holds the held-out splits {self._list(splits)}.")
        read = dict.fromkeys(str(file.path) for file in self.readable)
        if copies := [Path(n) for n in read if (own := _OF_COPIES.sub("", n)) != n and own in read]:
            remark(
                f"warning: {self.name} holds what look like packed or older copies of its other "
                f"files, and both are read: {self._list(copies)}. Name only the files to read."
            )

    def _list(self, paths: Iterable[Path]) -> str:
        return some_of(map(self._short, paths), 8)

    def _short(self, path: Path) -> Path:
        return path.relative_to(self.name) if Path(self.name) in path.parents else path


def survey(
    inputs: Inputs,
    options: ReadOptions = DEFAULTS,
    *,
    outside: Path | None = None,
    cache_dir: str | None = None,
) -> Survey:
    """A file that `inputs` names itself is never taken for a note."""
    names = [Path(os.path.expanduser(name)) for name in inputs]  # noqa: PTH111
    left_out: dict[Path, str] = {}
    paths = expand_paths(names, outside=outside, left_out=left_out)
    prepared = {path.parent for path in paths if path.suffix == ".keys"}
    own = {folder / name for folder in prepared for name in (MANIFEST, TOKENIZER)}
    paths = [path for path in paths if own.isdisjoint((path, path.parent))]
    files = look_at(paths, options, cache_dir)
    named = {name.resolve() for name in names}
    is_tree = is_source_tree(files)
    for path, reason in set_aside_notes(files, is_tree).items():
        if path.resolve() not in named:
            left_out[path] = reason
    rest = [file for file in files if file.path not in left_out]
    if not rest:  # A collection of such files is data.
        rest, left_out = files, {path: why for path, why in left_out.items() if path not in paths}
    _refuse([file for file in rest if file.format is Format.STAND_IN], len(rest))
    _check_options(rest, options)
    return Survey(some_of(names, 3), rest, options, is_tree, left_out)


def _refuse(files: Sequence[DataFile], among: int) -> None:
    if files:
        first = files[0]
        is_what = "is not text, but" if first.format is Format.FOREIGN else "is"
        others = f", as {len(files) - 1:,} more files cannot be read" if files[1:] else ""
        way_out = ", or name only the files to read." if among > len(files) else "."
        raise InputError(
            f"{first.path} {is_what} {first.format}{others}. {_ADVICE[first.format]}{way_out}"
        )


def _check_options(files: Sequence[DataFile], options: ReadOptions) -> None:
    formats = {file.format for file in files}
    if options.sheet and Format.WORKBOOK not in formats:
        raise InputError(f"`sheet` does not apply, as {files[0].path} is no xlsx. Leave it out.")
    if options.encoding and formats.isdisjoint((Format.PROSE, Format.JSON, Format.DELIMITED)):
        raise InputError(f"`encoding` does not apply to {files[0].path}. Leave it out.")


def _first_stem(path: Path) -> Path:
    return path.with_name(path.name.partition(".")[0])
