"""The frozen model that an objective compares with: a teacher, or a reference."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from treadle.architecture.shape import Shape
from treadle.checkpoint.manifest import BASE
from treadle.checkpoint.reader import StoredCheckpoint, open_checkpoint
from treadle.console import warn
from treadle.errors import InputError, RecipeError
from treadle.files import json_sha256
from treadle.formats.find import StoredModel, find_model
from treadle.planning.base_model import is_gone
from treadle.recipe.schema import Recipe
from treadle.run_folder import RunFolder
from treadle.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class SecondModel:
    title: str
    """Its name among a run's fingerprints."""
    stored: StoredModel
    fingerprint: str


def find_named(recipe: Recipe) -> StoredModel | None:
    """What `objective.teacher` or `objective.reference` names."""
    objective = recipe.objective
    if objective.other_model is None:
        return None
    try:
        return find_model(objective.other_model, objective.revision)
    except InputError as error:
        raise type(error)(f"{_key(recipe)}: {error}") from error


def with_carried_reference(recipe: Recipe, base: StoredModel) -> Recipe:
    """A run that carries another's optimizer goes on with that run, and so with its reference."""
    objective = recipe.objective
    if not (recipe.model.carry.optimizer and base.checkpoint and objective.has_reference):
        return recipe
    earlier = open_checkpoint(base.checkpoint).recipe
    if objective.reference:
        return recipe
    name, revision = earlier.objective.reference, earlier.objective.revision
    if not earlier.objective.has_reference:
        name, revision = recipe.model.from_, None  # With any adapters that it has trained.
    elif name is None and not recipe.lora:
        name, revision = earlier.model.from_, earlier.model.revision
    return recipe.with_overrides({"objective.reference": name, "objective.revision": revision})


def second_shape(recipe: Recipe) -> Shape | None:
    """That of the model which a resolved recipe holds beside the one that it trains."""
    if named := find_named(recipe):
        return named.shape
    if recipe.objective.has_reference and not recipe.lora:
        return recipe.model.shape()
    return None


def second_bytes(recipe: Recipe) -> int:
    """Its weights in bf16."""
    shape = second_shape(recipe)
    return 2 * shape.parameters if shape else 0


def flops_with_second_model(recipe: Recipe) -> Callable[[int], int]:
    """For each token of a sequence of some length. A forward pass is a third of a whole one."""
    trained = recipe.model.shape()
    second = second_shape(recipe) or (trained if recipe.objective.has_reference else None)
    return lambda length: (
        trained.flops_per_token(length) + (second.flops_per_token(length) // 3 if second else 0)
    )


def find_second_model(
    recipe: Recipe, tokenizer: Tokenizer, base: StoredModel | None, base_fingerprint: str | None
) -> SecondModel | None:
    """Check and fetch it. Unlike a base model it is needed to the end: no checkpoint holds it."""
    title = _title(recipe)
    if stored := find_named(recipe):
        _check_vocabulary(recipe, stored, tokenizer)
    elif not recipe.objective.has_reference:
        return None
    elif recipe.lora and base:  # The frozen weights, wherever the run's checkpoints find them.
        frozen = ["frozen", base_fingerprint or recipe.model.revision]
        return SecondModel(title, base, json_sha256(frozen))
    else:
        stored = _base_as_reference(recipe)
    _check_that_it_lasts(title, stored)
    return SecondModel(title, stored, stored.fingerprint())


def refuse_outgrown(recipe: Recipe, saved: StoredCheckpoint) -> None:
    """Say what became of a begun run's second model, if the run that made it has gone on."""
    began, title = saved.recipe, _title(recipe)
    key, name = _key(recipe), recipe.objective.other_model
    wanted = saved.manifest.fingerprints.get(title)
    if name != began.objective.other_model or wanted is None:
        return
    if name is None:
        key, name = "model.from", recipe.model.from_
        if name is None or name != began.model.from_:
            return
        if recipe.lora:  # Its checkpoints hold a base that has gone, or find it themselves.
            wanted = None if is_gone(name) else saved.manifest.fingerprints.get(BASE)
    path = Path(name)
    runs = map(RunFolder, (path, path.parent, path.parent.parent))
    run = next((run for run in runs if run.has_saved_recipe()), None)
    if wanted is None or run is None or not path.is_absolute() or _holds(path, wanted):
        return
    shorter = [RunFolder(folder) for folder in sorted(run.path.glob("earlier/steps-*"))]
    places = [
        place
        for folder in (*shorter, run)
        for place in (folder.model, *map(folder.checkpoint, folder.checkpoint_steps()))
    ]
    problem = f"{key}: {name} no longer holds {title} that this run began with."
    if found := next((place for place in places if _holds(place, wanted)), None):
        raise InputError(f"{problem} It is now in {found}. To go on, add {key}={found}")
    raise InputError(
        f"{problem} {run.path} has since been extended or trained again, or those weights were "
        f"deleted. Name a copy of them with {key}=FOLDER, or start anew with another --out."
    )


def _holds(place: Path, fingerprint: str) -> bool:
    try:
        return find_model(place).fingerprint() == fingerprint
    except InputError:
        return False


def _check_that_it_lasts(title: str, stored: StoredModel) -> None:
    if not (stored.is_checkpoint and stored.checkpoint):
        return
    path = stored.checkpoint.resolve()
    run = RunFolder(path.parent.parent)
    if path.parent != run.checkpoints or not run.recipe.exists():
        return
    if (result := run.read_result()) is None or result.status not in ("finished", "diverged"):
        raise InputError(
            f"{path} is {title}, which this run needs to its end. But {run.path} has not "
            "finished, and deletes its older checkpoints as it goes on. Copy the checkpoint out "
            "of that run, and name the copy."
        )


def _base_as_reference(recipe: Recipe) -> StoredModel:
    assert recipe.model.from_ is not None
    try:
        return find_model(recipe.model.from_, recipe.model.revision)
    except InputError as error:
        raise type(error)(
            f"model.from is also the reference model, which every step needs. {error}"
        ) from error


def _check_vocabulary(recipe: Recipe, stored: StoredModel, tokenizer: Tokenizer) -> None:
    key, rows = _key(recipe), recipe.model.shape().vocab_size
    if stored.tokenizer is None:
        raise RecipeError(f"{key}: {stored.name} has no tokenizer to check its vocabulary by.")
    theirs = stored.load_tokenizer().backend.get_vocab()
    differing = sorted(
        (id_, text)
        for text, id_ in tokenizer.backend.get_vocab().items()
        if theirs.get(text) != id_
    )
    their_ids = set(theirs.values())
    for id_, text in differing:
        # Models of one family give their reserved tokens other names.
        if text not in tokenizer.added_tokens or text in theirs or id_ not in their_ids:
            raise RecipeError(
                f"{key}: {stored.name} has another vocabulary than the model that is trained, "
                f"whose token {id_} is {text!r}. Both need the same tokenizer."
            )
    if differing:
        warn(f"{key}: {stored.name} knows the token {differing[0][1]!r} by another name.")
    if recipe.objective.teacher and rows > stored.shape.vocab_size:
        raise RecipeError(
            f"{key}: {stored.name} predicts {stored.shape.vocab_size} tokens, and the student "
            f"{rows}. model.vocab_size must not exceed the teacher's."
        )
    for size in ("heads", "kv_heads", "ffn", "vocab_size"):
        if getattr(stored.shape, size) % recipe.parallel.tensor:
            raise RecipeError(f"parallel.tensor must divide the {size} of {stored.name}.")
    if stored.shape.heads % (recipe.parallel.context * recipe.parallel.tensor):
        raise RecipeError(f"parallel.context must divide the heads of {stored.name}.")
    if stored.shape.experts and stored.shape.experts.count % recipe.parallel.expert:
        raise RecipeError(f"parallel.expert must divide the experts of {stored.name}.")


def _title(recipe: Recipe) -> str:
    return "the teacher" if recipe.objective.teacher else "the reference model"


def _key(recipe: Recipe) -> str:
    return "objective.teacher" if recipe.objective.teacher else "objective.reference"
