"""The model that a run starts from, which may move or go while the run lasts."""

from dataclasses import replace
from pathlib import Path

from treadle.checkpoint.manifest import BASE
from treadle.checkpoint.reader import StoredCheckpoint
from treadle.errors import InputError
from treadle.formats.find import StoredModel, find_model
from treadle.hub import is_hub_id
from treadle.recipe.schema import Recipe
from treadle.run_folder import RunFolder


def is_gone(name: str) -> bool:
    return name != "bytes" and not is_hub_id(name) and not Path(name).exists()


def find_base(
    recipe: Recipe, saved: StoredCheckpoint | None
) -> tuple[Recipe, StoredModel | None, str | None]:
    """The recipe with `model.from` settled, that model, and its fingerprint if it is local."""
    name = recipe.model.from_
    if name is None:
        return recipe, None, None
    if saved and saved.recipe.model.from_ and recipe.model.is_local:
        began = Path(saved.recipe.model.from_)
        if began.parts[-3:-1] == (Path(name).name, "checkpoints"):  # It was pinned, as below.
            name = str(RunFolder(Path(name)).checkpoints / began.name)
        if is_gone(name) and Path(name).name == began.name:
            base = replace(find_model(saved.path), tokenizer=saved.recipe.tokenizer)
            return _starting_from(recipe, name), base, saved.manifest.fingerprints.get(BASE)
    base = find_model(name, recipe.model.revision)
    if base.is_checkpoint and recipe.defaults > 1:
        name = str(base.checkpoint)  # The newest of an unfinished run, which will have newer ones.
    return _starting_from(recipe, name), base, base.fingerprint() if recipe.model.is_local else None


def _starting_from(recipe: Recipe, name: str) -> Recipe:
    return recipe.with_overrides({"model.from": name})


def require_unchanged(stored: StoredModel, fingerprint: str | None) -> None:
    """Preparing the data may take hours, in which a run that is extended replaces its weights."""
    if fingerprint is not None and stored.fingerprint() != fingerprint:
        raise InputError(
            f"The weights in {stored.name} were replaced while this run was starting, so it has "
            "taken no step. Name a copy that stays as it is."
        )


def is_another_base(checkpoint: StoredCheckpoint, recipe: Recipe, fingerprint: str | None) -> bool:
    """Whether a checkpoint without a base's fingerprint is of another local model than `recipe`."""
    began, name = checkpoint.recipe.model.from_, recipe.model.from_
    if BASE in checkpoint.manifest.fingerprints or not (began and name) or began == name:
        return False
    try:
        return find_model(began).fingerprint() != fingerprint
    except InputError:
        return Path(began).name != Path(name).name
