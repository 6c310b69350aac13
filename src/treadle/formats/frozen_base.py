"""Naming the base model in a LoRA checkpoint, and finding it again."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.checkpoint.manifest import FrozenBase
from treadle.checkpoint.reader import StoredCheckpoint
from treadle.data.memos import content_hash
from treadle.errors import InputError
from treadle.formats.find import StoredModel, find_model
from treadle.hub import is_hub_id
from treadle.recipe.schema import Recipe
from treadle.run_folder import RunFolder

if TYPE_CHECKING:
    from treadle.model.weights import Weights

_LINK = "base"


def name_base(base: StoredModel, new_ids: range, run: Path) -> FrozenBase:
    is_local = base.revision is None
    name = str(Path(base.name).absolute()) if is_local else base.name
    return FrozenBase(
        name=name,
        revision=base.revision,
        from_run=os.path.relpath(name, run.resolve()) if is_local else None,
        sha256=content_hash(base.fetch(), None),
        new_ids=(new_ids.start, new_ids.stop),
    )


def find_frozen_base(checkpoint: StoredCheckpoint, also: Recipe | None = None) -> StoredModel:
    """The very weights that the checkpoint names, or an error. `also` may say where they lie."""
    named = checkpoint.manifest.base
    assert named is not None
    reasons = []
    for name, revision in dict.fromkeys(_places(checkpoint, named, also)):
        try:
            found = find_model(name, revision)
            if content_hash(found.fetch(), None) == named.sha256:
                return found
            reasons.append(f"{name} holds other weights than those that it was trained on.")
        except InputError as error:
            reasons.append(str(error))
    link = _run_of(checkpoint) / _LINK
    raise InputError(
        f"{checkpoint.path} holds only a LoRA adapter, and needs its base model, {named.name}. "
        f"{' '.join(reasons) or 'That is gone.'} Put it back, or link to where it lies now: "
        f"ln -s FOLDER {link}"
    )


def frozen_weights(checkpoint: StoredCheckpoint, also: Recipe | None = None) -> "Weights":
    """What a LoRA run has left as it was."""
    from treadle.checkpoint.lora import SavedFrozen
    from treadle.formats.token_rows import GrownWeights

    if checkpoint.manifest.base is None:
        return SavedFrozen(checkpoint)
    base, rows = find_frozen_base(checkpoint, also), checkpoint.shape.vocab_size
    new = range(*checkpoint.manifest.base.new_ids)
    if new or rows > base.shape.vocab_size:
        return GrownWeights(base.weights(), base.shape, rows, new, checkpoint.recipe.seed)
    return base.weights()


def trained_weights(checkpoint: StoredCheckpoint, also: Recipe | None = None) -> "Weights":
    """The plain model: LoRA merged, and steps and gossiping workers averaged."""
    from treadle.checkpoint.lora import Merged

    if checkpoint.recipe.lora:
        return Merged(checkpoint, frozen_weights(checkpoint, also))
    return checkpoint.model_weights()


def _places(
    checkpoint: StoredCheckpoint, named: FrozenBase, also: Recipe | None
) -> Iterator[tuple[str, str | None]]:
    """Folders that exist, and then the hub."""
    run = _run_of(checkpoint)
    folders = [run / _LINK]
    with suppress(InputError):  # A run that went on after its base had moved says where to.
        recipe = also or Recipe.load(RunFolder(run).recipe)
        folders += [Path(recipe.model.from_ or "")] * recipe.model.is_local
    if named.from_run:
        folders += [Path(named.name), (run / named.from_run).resolve()]
        folders += sorted(Path(named.name.removesuffix("/model")).glob("earlier/*/model"))
    yield from ((str(folder.absolute()), None) for folder in folders if folder.exists())
    if is_hub_id(named.name):
        yield named.name, named.revision


def _run_of(checkpoint: StoredCheckpoint) -> Path:
    """A checkpoint that was copied out of its run stands for itself."""
    path = checkpoint.path.absolute()
    return path.parents[1] if RunFolder(path.parent.parent).checkpoints == path.parent else path
