"""`treadle import`: from another trainer's file to treadle's own files."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.campaign.grid.definition import Campaign
from treadle.errors import InputError, RecipeError
from treadle.importers.changes import UserChanges
from treadle.importers.detect import FORMATS, Imported, is_recipe_key, translate
from treadle.importers.reading import read_file
from treadle.importers.translation import Account, ImportedTable, Translation
from treadle.importers.writing import render, stated
from treadle.mixture.definition import Search
from treadle.ownership import write_output
from treadle.recipe.overrides import Overrides, apply_overrides
from treadle.recipe.validation import validate
from treadle.reports.tables import write_csv

_YAML_SUFFIXES = (".yaml", ".yml")
_COMMANDS = {"recipe": "train", "search": "mix search", "campaign": "campaign run"}


@dataclass(frozen=True)
class ImportedFile:
    kind: str
    """`recipe`, `search` or `campaign`."""
    path: Path
    table: Path | None
    """A search's candidates, or a campaign's recorded results."""
    rows: int | None
    """The candidates or the runs in the table."""
    tokens: int | None
    """Of one run, where the file fixes them."""


@dataclass(frozen=True)
class Conversion:
    format: str
    outputs: list[ImportedFile]
    keys: list[Account]
    notes: list[str]


def import_file(
    path: Path, out: Path, overrides: Overrides = (), *, overwrite: bool = False
) -> Conversion:
    """Translate a file into `out`, a YAML file or a folder. It writes all or nothing."""
    values, found = read_file(path, FORMATS)
    if found is None:
        raise RecipeError(
            f"{path} is in none of the formats that treadle imports: "
            f"{', '.join(one.name for one in FORMATS)}. A treadle recipe needs no import."
        )
    imported = translate(path, values, found, UserChanges.parse(overrides))
    out = Path(os.path.abspath(out.expanduser()))  # noqa: PTH100
    outputs = []
    texts: dict[Path, str] = {}
    for translation in imported.translations:
        target = _target(out, translation, is_alone=len(imported.translations) == 1)
        output, own_texts = _draft(imported, translation, target)
        outputs.append(output)
        texts |= own_texts
    changed = {target: text for target, text in texts.items() if not _holds(target, text)}
    for target in changed:
        if target.is_dir() or (target.exists() and target.samefile(path)):
            raise InputError(f"{target} is the original, or a folder. Choose another --out.")
        if target.exists() and not overwrite:
            raise InputError(f"{target} exists, and differs. Choose another --out, or --overwrite.")
    for target, text in changed.items():
        if not target.parent.is_dir() and any(map(Path.is_file, target.parents)):
            raise InputError(f"{target} would lie inside a file. Choose another --out.")
        write_output(target, text)
    return Conversion(found.name, outputs, imported.accounts, list(imported.messages()))


def _target(out: Path, translation: Translation, *, is_alone: bool) -> Path:
    if out.is_dir() or out.suffix.lower() not in _YAML_SUFFIXES:
        return out / f"{translation.name}.yaml"
    return out if is_alone else out.with_stem(f"{out.stem}-{translation.name}")


def _holds(path: Path, text: str) -> bool:
    return path.is_file() and path.read_bytes() == text.encode()


def _draft(
    imported: Imported, job: Translation, path: Path
) -> tuple[ImportedFile, dict[Path, str]]:
    kind, recipe, notes = str(job.kind), imported.recipe(job), imported.notes(job)
    noted = [one.key for one in notes if one.key]
    values = stated(recipe, noted)
    table = path.with_suffix(".csv") if job.table else None
    if kind != "recipe":
        outer = _outer_values(imported, job, table)
        definition = validate(
            Search if kind == "search" else Campaign,
            outer | {"recipe": values},
            folder=None,
            origin=f"{imported.path}, as a treadle {kind}",
        )
        rest = stated(definition, noted)
        values = {"recipe": values} | {key: rest[key] for key in outer if key in rest}
    heading = [
        f"Imported from {imported.path.name} ({imported.format}).",
        f"Run it with: treadle {_COMMANDS[kind]} {path.name} --out FOLDER",
        *[f"Replay it with: treadle campaign replay {path.name} {path.stem}.csv"]
        * (kind == "campaign"),
        *(f"Waived {waiver}." for waiver in imported.waivers()),
    ]
    texts = {path: render(values, heading, notes, path.parent)}
    if table and job.table:
        texts[table] = _csv_text(job.table)
    steps = recipe.train.steps if kind != "campaign" else None
    tokens = steps and steps * recipe.train.batch_size * recipe.data.seq_len
    return ImportedFile(
        kind, path, table, len(job.table.rows) if job.table else None, tokens
    ), texts


def _outer_values(imported: Imported, job: Translation, table: Path | None) -> dict[str, Any]:
    """The keys of a search or campaign that lie outside its recipe."""
    values: dict[str, Any] = {}
    settings = job.settings | ({"candidates": str(table)} if job.kind == "search" else {})
    for key, value in _outer_items(settings, imported.changes.overrides):
        section, _, inner = key.partition(".")
        if section == "grid" and inner and isinstance(values.get(section), dict):
            values[section][inner] = value  # A grid's own keys hold dots.
            continue
        if section in ("horizons", "branch_every") and section in values:
            values[section] = {}  # They take one unit.
        values = apply_overrides(values, {key: value})
    return values


def _outer_items(*layers: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    return (item for layer in layers for item in layer.items() if not is_recipe_key(item[0]))


def _csv_text(table: ImportedTable) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        write_csv(file := Path(scratch, "table.csv"), table.header, table.rows)
        return file.read_bytes().decode()
