"""Looking up the rows that one step of a run trained on."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from treadle.checkpoint.reader import StoredCheckpoint, open_checkpoint
from treadle.console import note, warn
from treadle.data.corpus import open_corpus
from treadle.data.order.stream import Stream
from treadle.data.rows import IGNORED, Row
from treadle.errors import CheckpointError, InputError
from treadle.planning.position import rows_of
from treadle.recipe.schema import Recipe
from treadle.run_folder import RunFolder
from treadle.text.tokenizer import Tokenizer, load_tokenizer


@dataclass(frozen=True)
class StepRow:
    number: int
    """In the stream."""
    source: str
    epoch: int
    index: int
    """In the source."""
    tokens: list[int] | None = None
    """This and the rest are None if the source has since been removed or changed."""
    targets: list[int] | None = None
    text: str | None = None


def step_rows(run: Path, step: int) -> list[StepRow]:
    """The rows of the `step`-th update, counted from 1, over all devices."""
    checkpoint = _nearest_checkpoint(RunFolder(run), step)
    manifest = checkpoint.manifest
    if not manifest.state.first_step <= step <= manifest.steps:
        raise InputError(
            f"{run} has no step {step}. Its steps are {manifest.state.first_step} to "
            f"{manifest.steps}."
        )
    if step > checkpoint.step:
        note(f"The newest checkpoint is at step {checkpoint.step}. These rows follow from it.")
    tokenizer = load_tokenizer(checkpoint.path / "tokenizer")
    corpus = open_corpus(_with_open_sources(checkpoint), tokenizer)
    known = manifest.fingerprints.values()
    sources = {name: s for name, s in corpus.sources.items() if s.fingerprint in known}
    for name in sorted(corpus.sources.keys() - sources.keys()):
        warn(f"The source '{name}' has changed since, so the text of its rows is not shown.")
    stream = Stream.as_stored(sources, manifest.stream)
    rows = []
    for number in rows_of(checkpoint, step):
        name, epoch, index = stream.locate(number)
        content = _content(stream.rows([number])[0], tokenizer) if name in sources else ()
        rows.append(StepRow(number, name, epoch, index, *content))
    return rows


def _with_open_sources(checkpoint: StoredCheckpoint) -> Recipe:
    """A source that was removed on resume stays in the recipe, though its files may be gone."""
    recipe, known = checkpoint.recipe, checkpoint.manifest.fingerprints
    sources = {
        name: spec.model_copy(update={"weight": 1.0})
        for name, spec in recipe.data.sources.items()
        if f"the source data '{name}'" in known
    }
    return recipe.model_copy(update={"data": recipe.data.model_copy(update={"sources": sources})})


def _nearest_checkpoint(folder: RunFolder, step: int) -> StoredCheckpoint:
    """The nearest checkpoint after `step`, whose sources are likeliest to be that step's."""
    for saved in sorted(folder.checkpoint_steps(), key=lambda at: (at < step, abs(at - step))):
        with suppress(CheckpointError):
            return open_checkpoint(folder.checkpoint(saved))
    raise InputError(
        f"{folder.path} has no readable checkpoint, which would record the order of its data. "
        "Name a run's folder, once it has saved."
    )


def _content(row: Row, tokenizer: Tokenizer) -> tuple[list[int], list[int], str]:
    text = "\n--- compared with\n".join(_text(member, tokenizer) for member in row.group)
    return row.tokens.tolist(), row.targets.tolist(), text


def _text(row: Row, tokenizer: Tokenizer) -> str:
    if row.task:
        return tokenizer.decode(row.tokens.tolist())
    trained = np.flatnonzero(row.targets != IGNORED)  # What follows the last is padding.
    ids = [*row.tokens[: trained[-1] + 1], row.targets[trained[-1]]] if len(trained) else []
    return tokenizer.decode(ids)
