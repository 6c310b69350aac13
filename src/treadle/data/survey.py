"""Which of a source's files are its data. Each of the others is named, or the source is refused."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from pathlib import Path
from typing import Self

from treadle.data.formats import (
    DEFAULTS,
    TABLES,
    Format,
    ReadOptions,
    format_of,
    own_suffix,
    read_head,
)
from treadle.data.inputs import Inputs, expand_paths, total_bytes
from treadle.data.manifest import MANIFEST, TOKENIZER
from treadle.data.memos import remembered, stamps
from treadle.data.remarks import remark, some_of
from treadle.data.tables.cells import text_column
from treadle.data.tables.records import first_records
from treadle.data.token_files import TOKEN_SUFFIXES, holds_tokens
from treadle.errors import InputError
from treadle.files import read_json

_RULES = 2
"""Part of what the cache is asked for. Raise it when `_look_at` changes its answers."""
_FEW = 8
_NOTES = re.compile(
    r"(readme|licen[cs]e|copying|copyright|notice|citation|changelog|authors|contributing"
    r"|code_of_conduct|datasheet|data(set)?[_-]?card|checksums?|(md5|sha\d+)sums?)"
    r"([._-][\w.-]*)?(?<!\.py)|_(success|(common_)?metadata|(committed|started)_\d+)"
    r"|.*\.(md5|sha\d+|crc|cff)",
    re.I,
)
_METADATA = re.compile(
    r"(dataset_(infos?|dict)|state|(.*[_-])?(metadata|croissant)|manifest|index|stats|config)\.json"
)
_OF_TOKENIZERS = re.compile(r"(merges|vocab)\.txt|.*\.(model|vocab|tiktoken|jinja)")
_LOGS = re.compile(r".*\.log|nohup\.out|slurm-.*\.out")
_SCRIPTS = (".py", ".sh", ".ipynb", ".yaml", ".yml", ".toml", ".cfg")
_CORPUS_SUFFIXES = ("", ".txt", ".text", ".raw", ".gz", ".zst", ".zstd", ".bz2", ".xz", ".lz4")
_UNREADABLE = (Format.OTHER_SPREADSHEET, Format.FOREIGN, Format.BINARY)
_ADVICE = {
    Format.STAND_IN: "Fetch the file itself (`git lfs pull`, `dvc pull`, `git annex get`)",
    Format.OTHER_SPREADSHEET: "Save it as one of xlsx and CSV",
    Format.FOREIGN: "Unpack it, or convert it to text, JSONL or Parquet",
    Format.BINARY: "Give text, JSONL or Parquet; if it is text, name its `encoding`",
}


class Doubt(StrEnum):
    """Why a file may be no data."""

    TABLE = auto()
    """It is JSON or CSV without a field of text, as trees of source code hold them too."""
    OBJECT = auto()
    """The same, of one JSON object."""
    SHARD = auto()
    """The same, under a name that the files of a corpus have."""
    RECIPE = auto()


@dataclass(frozen=True)
class DataFile:
    path: Path
    format: Format
    doubt: Doubt | None = None

    @property
    def is_table(self) -> bool:
        return self.format in TABLES

    @property
    def is_prose(self) -> bool:
        return self.format is Format.PROSE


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
        """The one whose columns tell what the source holds."""
        tables = (file for file in self.files if file.is_table)
        return min(tables, key=lambda file: file.doubt is Doubt.OBJECT, default=None)

    @property
    def holds_tokens(self) -> bool:
        return holds_tokens(self.paths)

    def as_text(self, *, told: bool = False) -> Self:
        """With each file in the format to read it in. `told` says that all of them are text."""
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
            and file.path.suffix not in (*_SCRIPTS, ".pkl")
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

    def _list(self, paths: Iterable[Path]) -> str:
        return some_of(map(self._short, paths), _FEW)

    def _short(self, path: Path) -> Path:
        return path.relative_to(self.name) if Path(self.name) in path.parents else path


def survey(
    inputs: Inputs,
    options: ReadOptions = DEFAULTS,
    *,
    outside: Path | None = None,
    cache_dir: str | None = None,
) -> Survey:
    """Look at the start of each file, once while it is unchanged. A named file is never a note."""
    names = [Path(os.path.expanduser(name)) for name in inputs]  # noqa: PTH111
    left_out: dict[Path, str] = {}
    paths = expand_paths(names, outside=outside, left_out=left_out)
    prepared = {path.parent for path in paths if path.suffix == ".keys"}
    own = {folder / name for folder in prepared for name in (MANIFEST, TOKENIZER)}
    paths = [path for path in paths if own.isdisjoint((path, path.parent))]
    key = ["survey", _RULES, stamps(paths), vars(options)]
    found = remembered(key, lambda: [_look_at(path, options) for path in paths], cache_dir)
    files = [
        DataFile(path, Format(kind), Doubt(doubt) if doubt else None)
        for path, (kind, doubt) in zip(paths, found, strict=True)
    ]
    named = {name.resolve() for name in names}
    is_tree = _is_tree(files)
    for path, reason in _set_aside(files, is_tree).items():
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


def _look_at(path: Path, options: ReadOptions) -> tuple[Format, Doubt | None]:
    if path.suffix in (*TOKEN_SUFFIXES, ".keys"):  # Ids may begin as any format does.
        return Format.BINARY, None
    kind = format_of(path, options.encoding)
    if kind is Format.PROSE and path.suffix in (".yaml", ".yml"):
        head = read_head(path)
        if re.search(rb"^data:", head, re.M) and re.search(rb"\bsources:", head):
            return kind, Doubt.RECIPE
    if kind not in (Format.JSON, Format.DELIMITED) or path.suffix.lower() in (".jsonl", ".ndjson"):
        return kind, None
    is_shard = path.suffix.lower() in _CORPUS_SUFFIXES or own_suffix(path) != path.suffix.lower()
    try:
        rows = first_records(path, lambda row: bool(text_column(row, options.field)), options)
    except InputError:
        return kind, Doubt.SHARD if is_shard else Doubt.TABLE
    if rows and text_column(rows[0].values, options.field):
        return kind, None
    if is_shard:
        return kind, Doubt.SHARD
    return kind, Doubt.OBJECT if kind is Format.JSON and len(rows) == 1 else Doubt.TABLE


def _is_tree(files: Sequence[DataFile]) -> bool:
    code, data = [], []
    for file in files:
        if _is_note(file) or file.doubt in (Doubt.OBJECT, Doubt.RECIPE):
            continue
        if file.is_prose and own_suffix(file.path) not in _CORPUS_SUFFIXES:
            code.append(file.path)
        elif file.format not in (Format.MEDIA, Format.BINARY) or holds_tokens([file.path]):
            data.append(file.path)
    return len(code) > max(len(data), 1) and total_bytes(code) > total_bytes(data)


def _is_note(file: DataFile) -> bool:
    name = file.path.name
    if name.startswith("_") and _NOTES.fullmatch(name):
        return True
    if file.doubt is Doubt.OBJECT:
        return bool(_METADATA.fullmatch(name))
    is_fetched = file.path.suffix == ".dvc" and file.path.with_suffix("").exists()
    return is_fetched or (file.is_prose and bool(_NOTES.fullmatch(name) or _LOGS.fullmatch(name)))


def _set_aside(files: Sequence[DataFile], is_tree: bool) -> dict[Path, str]:
    """The files that come with data and are none, each with the reason."""
    aside = {file.path: "a recipe" for file in files if file.doubt is Doubt.RECIPE}
    if is_tree:
        return aside
    notes = [file for file in files if _is_note(file)]
    written = [file.path for file in notes if file.is_prose]
    if len(written) > _FEW and 2 * total_bytes(written) > total_bytes(f.path for f in files):
        notes = [file for file in notes if not file.is_prose]
    scripts = [file for file in files if file.is_prose and file.path.suffix in _SCRIPTS]
    if len(scripts) <= _FEW and any(f.is_table and not _is_note(f) for f in files):
        notes += scripts
    return {file.path: "notes" for file in notes} | aside | _not_saved_rows(files)


def _not_saved_rows(files: Sequence[DataFile]) -> dict[Path, str]:
    """`datasets` lists the files that `save_to_disk` wrote, and puts its caches beside them."""
    arrows = defaultdict(list)
    for file in files:
        if file.format is Format.ARROW:
            arrows[file.path.parent].append(file.path)
    paths = {file.path for file in files}
    saved = [folder for folder in arrows if folder / "state.json" in paths]
    splits = [folder for folder in saved if folder.parent / "dataset_dict.json" in paths]
    for parent in {folder.parent for folder in splits}:
        if len(own := [folder for folder in splits if folder.parent == parent]) > 1:
            raise InputError(f"{parent} holds several splits. Name one of {some_of(own)}.")
    others = {}
    for folder in saved:
        state = read_json(folder / "state.json")
        try:
            listed = {folder / entry["filename"] for entry in state["_data_files"]}
        except (KeyError, TypeError):
            continue
        for path in sorted(listed - paths):
            raise InputError(f"{path} is missing, though state.json lists it. Copy it again.")
        others |= {
            path: "not listed in state.json" for path in arrows[folder] if path not in listed
        }
    return others


def _check_options(files: Sequence[DataFile], options: ReadOptions) -> None:
    formats = {file.format for file in files}
    if options.sheet and Format.WORKBOOK not in formats:
        raise InputError(f"`sheet` does not apply, as {files[0].path} is no xlsx. Leave it out.")
    if options.encoding and formats.isdisjoint((Format.PROSE, Format.JSON, Format.DELIMITED)):
        raise InputError(f"`encoding` does not apply to {files[0].path}. Leave it out.")


def _first_stem(path: Path) -> Path:
    return path.with_name(path.name.partition(".")[0])
