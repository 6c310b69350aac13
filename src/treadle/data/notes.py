"""Telling a dataset's notes from its data."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from treadle.data.data_files import CORPUS_SUFFIXES, DataFile, Doubt
from treadle.data.inputs import total_bytes
from treadle.data.tokens.token_files import holds_tokens
from treadle.errors import InputError
from treadle.files import read_json
from treadle.tables.formats import (
    Format,
    own_suffix,
)
from treadle.tables.remarks import some_of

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
_LOGS = re.compile(r".*\.log|nohup\.out|slurm-.*\.out")
SCRIPTS = (".py", ".sh", ".ipynb", ".yaml", ".yml", ".toml", ".cfg")


def is_source_tree(files: Sequence[DataFile]) -> bool:
    """Whether most are source code or documentation, among which a README is text too."""
    code, data = [], []
    for file in files:
        if _is_note(file) or file.doubt in (Doubt.OBJECT, Doubt.RECIPE):
            continue
        if file.is_prose and own_suffix(file.path) not in CORPUS_SUFFIXES:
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


def set_aside_notes(files: Sequence[DataFile], is_tree: bool) -> dict[Path, str]:
    """The files that come with data and are none, each with the reason."""
    aside = {file.path: "a recipe" for file in files if file.doubt is Doubt.RECIPE}
    if is_tree:
        return aside
    notes = [file for file in files if _is_note(file)]
    written = [file.path for file in notes if file.is_prose]
    if len(written) > _FEW and 2 * total_bytes(written) > total_bytes(f.path for f in files):
        notes = [file for file in notes if not file.is_prose]
    scripts = [file for file in files if file.is_prose and file.path.suffix in SCRIPTS]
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
    others: dict[Path, str] = {}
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
