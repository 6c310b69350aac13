"""Recognising another trainer's file by its content, and reading it as a recipe."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from treadle.console import note, warn
from treadle.errors import RecipeError
from treadle.importers.campaign_record import CAMPAIGN_RECORD
from treadle.importers.changes import RELOCATE, WAIVE, UserChanges
from treadle.importers.climb import CLIMB
from treadle.importers.finetuning import FINETUNING
from treadle.importers.lingua import LINGUA
from treadle.importers.olmo import OLMO
from treadle.importers.places import Places
from treadle.importers.reading import read_file
from treadle.importers.translation import (
    Account,
    ConfigFormat,
    Note,
    Original,
    Translation,
    overlaps,
)
from treadle.recipe.migration import migrated
from treadle.recipe.overrides import Overrides, apply_overrides
from treadle.recipe.schema import Recipe, is_under
from treadle.recipe.validation import dotted_keys
from treadle.recipe.yaml_files import as_mapping

FORMATS = (OLMO, LINGUA, FINETUNING, CLIMB, CAMPAIGN_RECORD)
_MOST_SHOWN = 30


@dataclass(frozen=True)
class Imported:
    path: Path
    format: str
    translations: list[Translation]
    """One for each treadle file."""
    accounts: list[Account]
    changes: UserChanges
    remarks: list[Note]
    """The notes that concern the file as a whole."""

    def recipe(self, translation: Translation) -> Recipe:
        ours = self.changes
        if translation.kind != "recipe":
            ours = replace(ours, overrides=_of_recipe(ours.overrides))
        values = ours.applied(apply_overrides({}, _of_recipe(translation.settings)))
        return Recipe.from_dict(values, origin=f"{self.path}, as a treadle recipe")

    def notes(self, translation: Translation) -> list[Note]:
        """The assumptions and traps that no override has settled."""
        values = apply_overrides({}, _of_recipe(translation.settings))
        settled = [*self.changes.overrides, *self.changes.displaced(values)]
        # A path replaces a hub dataset, and validation data replaces the part that is held out.
        if overlaps("data.validation", settled):
            settled.append("data.validation_fraction")
        return [one for one in translation.notes if not (one.key and is_under(one.key, settled))]

    def messages(self) -> Iterator[str]:
        notes = [one for translation in self.translations for one in self.notes(translation)]
        for one in dict.fromkeys([*notes, *self.remarks]):
            yield f"{one.key}: {one.text}" if one.key else one.text

    def waivers(self) -> list[str]:
        return [f"{one.key}: {one.detail}" for one in self.accounts if one.status == "waived"]


def read_recipe(path: str | os.PathLike[str], overrides: Overrides = ()) -> Recipe:
    """A treadle recipe, or another trainer's file for a single run.

    Overrides name treadle's keys. For another trainer's file, `waive=KEY,...` accepts keys that
    are unsupported, and `relocate=OLD=NEW` changes the start of its paths.
    """
    file, changes = Path(path), UserChanges.parse(overrides)
    values, found = read_file(file, FORMATS)
    if found is None:
        values = as_mapping(values, file)
        if changes.waived or changes.moves:
            raise RecipeError(f"{WAIVE} and {RELOCATE} apply only to another trainer's file.")
        return Recipe.from_dict(
            changes.applied(migrated(values)), folder=file.parent, origin=str(file)
        )
    if found in (CLIMB, CAMPAIGN_RECORD):
        raise RecipeError(
            f"{file} holds many runs ({found.name}). Translate it with `treadle import`."
        )
    imported = translate(file, values, found, changes)
    recipe = imported.recipe(imported.translations[0])
    note(f"{file}: read as {found.name}. `treadle import --explain` accounts for every key.")
    for message in imported.messages():
        note(f"note: {message}")
    for waiver in imported.waivers():
        warn(f"waived {waiver}")
    return recipe


def translate(path: Path, values: Any, found: ConfigFormat, changes: UserChanges) -> Imported:
    """The file's translations. A key that is neither supported nor waived is refused."""
    places = Places(path.absolute().parent, changes.moves)
    translations = found.translate(Original(path, values, places))
    for job in translations:
        is_endless = job.settings.get("schedule.name") in ("constant", "inverse_sqrt")
        if is_endless and not job.settings.get("schedule.warmup_fraction"):
            job.withdraw("schedule.steps", "this schedule does not depend on a length")
    accounts = [account for one in translations for account in one.accounts()]
    _check_names(changes, accounts)
    for old in changes.moves.keys() - places.used_moves:
        raise RecipeError(f"{RELOCATE}: no path in {path} starts with the folder {old}.")
    remarks = [Note(None, "The random numbers differ: initial weights and the order of the data.")]
    remarks += [
        Note(None, f"Paths start with {start}. Name a local folder: '{RELOCATE}={start}=FOLDER'.")
        for start in sorted(places.unreachable)
    ]
    files = [one for one in translations if one.kind]
    return Imported(path, found.name, files, _waive(path, accounts, changes), changes, remarks)


def _of_recipe(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if is_recipe_key(key)}


def is_recipe_key(key: str) -> bool:
    return key.partition(".")[0] in Recipe.model_fields


def _check_names(changes: UserChanges, accounts: list[Account]) -> None:
    ours = set(dotted_keys(Recipe))
    for one in accounts:
        names = {one.key, one.key.removeprefix("training_args.")} - ours
        if one.status == "translated" and names & set(changes.overrides) - {"budget"}:
            raise RecipeError(
                f"Overrides take treadle's names, and {one.key} has become {one.detail}."
            )


def _waive(path: Path, accounts: list[Account], changes: UserChanges) -> list[Account]:
    unsupported = [one for one in accounts if one.status == "unsupported"]
    for key in changes.waived:
        if key != "all" and not any(is_under(one.key, [key]) for one in accounts):
            raise RecipeError(f"{WAIVE}: {path} has no key {key}.")
    left = [one for one in unsupported if not is_under(one.key, changes.waived)]
    if left and "all" not in changes.waived:
        lines = [f"  {one.key[:80]}: {one.detail}" for one in left[:_MOST_SHOWN]]
        if len(left) > _MOST_SHOWN:
            lines.append(f"  and {len(left) - _MOST_SHOWN} more")
        raise RecipeError(
            f"{path} has settings that treadle does not support, and that may change the result:\n"
            + "\n".join(lines)
            + f"\nTo go on without them, add {WAIVE}=KEY,KEY or {WAIVE}=all."
        )
    return [
        replace(one, status="waived") if one.status == "unsupported" else one for one in accounts
    ]
