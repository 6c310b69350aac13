"""Everything that can be checked, downloaded or tokenized before a device is needed."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from treadle.architecture.families import without_family
from treadle.architecture.shape import Shape
from treadle.checkpoint.manifest import BASE
from treadle.checkpoint.reader import StoredCheckpoint, is_checkpoint, open_checkpoint
from treadle.console import note, warn
from treadle.data.corpus import Corpus, open_corpus
from treadle.data.tokens.token_source import TokenSource
from treadle.errors import CheckpointError, InputError, RecipeError
from treadle.extras import require
from treadle.files import json_sha256
from treadle.formats.find import StoredModel
from treadle.hub import is_hub_id
from treadle.optim.timeline import Timeline
from treadle.planning.base_model import find_base, is_gone
from treadle.planning.rates import refuse_idle_groups
from treadle.planning.resolve import count_steps, resolve, with_warmup
from treadle.planning.sampling import check_sampling
from treadle.planning.second_model import SecondModel, find_second_model, refuse_outgrown
from treadle.planning.task_scores import check_tasks
from treadle.planning.vocabulary import as_identified, recipe_tokenizer, rows_to_train
from treadle.recipe.migration import stored_identity
from treadle.recipe.model import Carry, Init
from treadle.recipe.overrides import flatten
from treadle.recipe.plugin_uses import with_versions
from treadle.recipe.schema import Recipe, with_edition
from treadle.recipe.unused import refuse_unreached
from treadle.run_folder import RunFolder
from treadle.sections.marks import EDITION
from treadle.text.chat import reply_stop_ids
from treadle.text.tokenizer import Tokenizer, load_tokenizer
from treadle.transforms.groups import check_transforms


@dataclass(frozen=True)
class ResolvedRun:
    recipe: Recipe
    """With every default resolved."""
    shape: Shape
    steps: int
    tokenizer: Tokenizer
    corpus: Corpus
    base: StoredModel | None
    """What `model.from` names."""
    base_fingerprint: str | None = None
    """That of a local model. A hub model is known by its commit."""
    second_model: SecondModel | None = None

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline(self.recipe, self.steps)

    @property
    def fingerprints(self) -> dict[str, str]:
        """What the data and the base model are, wherever they lie."""
        base = {BASE: self.base_fingerprint} if self.base_fingerprint else {}
        return self._of_data | self._of_second_model | base

    @property
    def _of_second_model(self) -> dict[str, str]:
        second = self.second_model
        return {second.title: second.fingerprint} if second else {}

    @cached_property
    def _of_data(self) -> dict[str, str]:
        corpus = self.corpus
        splits = {"source": corpus.sources, "validation": corpus.validation, "test": corpus.test}
        return {"the tokenizer": as_identified(self.tokenizer, self.recipe).fingerprint} | {
            f"the {split} data '{name}'": source.fingerprint
            for split, sources in splits.items()
            for name, source in sources.items()
        }

    @cached_property
    def identity(self) -> dict[str, str]:
        settings = json_sha256(stored_identity(self.recipe))
        return {"recipe": settings, "data": json_sha256(self._of_data | self.hashed_base)}

    @property
    def hashed_base(self) -> dict[str, str]:
        """The models' part in a hash. The first edition hashed the base's path instead."""
        is_hashed = self.recipe.defaults > 1
        base = {BASE: self.base_fingerprint} if self.base_fingerprint and is_hashed else {}
        return base | self._of_second_model

    @property
    def best_metric(self) -> str:
        """The metric that ranks the best checkpoints."""
        name = self.recipe.eval.best_by
        return f"val_loss/{name}" if name and len(self.corpus.validation) > 1 else "val_loss"

    @property
    def is_masked(self) -> bool:
        """Whether its passes may have a document mask."""
        return self.recipe.data.document_masking or self.corpus.has_examples

    def context(self, step: int) -> int:
        """The longest sequences that the weights of `step` have been trained on."""
        return max(self.timeline.stages.longest_row(step), self.base.context if self.base else 0)

    @property
    def traits(self) -> dict[str, Any]:
        """What the final model says about itself beyond its shape."""
        base = self.base
        reply_ends = reply_stop_ids(self.tokenizer) if self.corpus.has_examples else ()
        document_ends = () if self.recipe.data.eos_id is None else (self.recipe.data.eos_id,)
        return {
            "context": self.context(self.steps),
            "stop_ids": sorted({*reply_ends, *document_ends, *(base.stop_ids if base else ())}),
            "sampling": dict(base.sampling) if base else {},
            "settings": dict(base.settings) if base else {},
            "base_type": base.float_type() if base else None,
        }


def preflight(
    recipe: Recipe, out: Path | None = None, continue_from: Path | None = None
) -> ResolvedRun:
    """A run that has begun in `out` keeps its defaults and hub commits, and outlives its base."""
    recipe = with_edition(recipe, edition_at(out, continue_from))
    saved = _newest_readable(RunFolder(out)) if out else None
    if saved:
        recipe = _pin(recipe, saved.recipe)
    elif recipe.model.from_ and recipe.model.init != Init():
        raise RecipeError("model.init has no effect beside model.from. Leave one of them out.")
    if continued := saved or _checkpoint_at(continue_from):
        recipe = with_versions(recipe, continued.recipe.plugins)
        refuse_outgrown(recipe, continued)
    recipe, base, base_fingerprint = find_base(recipe, saved)
    recipe = resolve(recipe, base)
    shape = recipe.model.shape()
    check_transforms(recipe)
    _check_extras(recipe)
    if reason := without_family(shape):
        note(f"{reason} Only treadle will run it.")
    if base:
        _check_carry(recipe, base)
    tokenizer = _load_tokenizer(recipe, saved)
    revision = tokenizer.revision
    if recipe.defaults == 1:
        tokenizer = tokenizer.within(shape.vocab_size)
        _tell_of_misreading(tokenizer, saved)
    _check_vocabulary(recipe, shape, tokenizer)
    check_tasks(recipe, tokenizer)
    if base:
        base.fetch()
    second = find_second_model(recipe, tokenizer, base, base_fingerprint)

    corpus = open_corpus(recipe, tokenizer)
    tokenizer = corpus.for_prompts(tokenizer, from_scratch=base is None)
    if recipe.best_checkpoints and not corpus.validation:
        raise RecipeError(
            "train.final_model: best and checkpoint.keep_best need validation data, and there is "
            "none. Give data.validation, or raise data.validation_fraction."
        )
    if recipe.eval.best_by not in (None, *corpus.validation):
        raise RecipeError(f"eval.best_by: choose one of {', '.join(corpus.validation)}.")
    check_sampling(recipe, corpus)
    steps = count_steps(recipe, corpus)
    assert steps is not None
    # A begun run may be cut short, and a campaign's short runs are the start of its long ones.
    if out and not (saved or continue_from or RunFolder(out).is_trial):
        refuse_unreached(recipe, steps)
    if base and not saved:
        _check_steps_left(recipe, base, steps)
    pins: dict[str, Any] = {**corpus.pins, "tokenizer_revision": revision}
    if base and recipe.lora and recipe.lora.rows == "auto":
        pins["lora.rows"] = _lora_rows(recipe, tokenizer, corpus, base, saved)
    recipe = with_warmup(recipe.with_overrides(pins), steps)
    refuse_idle_groups(recipe, shape)  # Only now are LoRA's rows known.
    prepared = ResolvedRun(recipe, shape, steps, tokenizer, corpus, base, base_fingerprint, second)
    prepared.timeline.at(steps)  # Refuses now what it would refuse late in the run.
    _check_row_lengths(prepared)
    return prepared


def edition_at(out: Path | None, continue_from: Path | None = None) -> int:
    """The edition of the defaults that the first of these runs or checkpoints started with."""
    if out:  # This is the first look into it, and what it holds may be anything.
        RunFolder(out).require_usable()
    for path in filter(None, (out, continue_from)):
        folder = RunFolder(path)
        if is_checkpoint(path):
            return open_checkpoint(path).recipe.defaults
        if checkpoint := _newest_readable(folder):
            return checkpoint.recipe.defaults
        if folder.has_saved_recipe() and folder.result.exists():
            return Recipe.load(folder.recipe).defaults
    return EDITION


def _checkpoint_at(path: Path | None) -> StoredCheckpoint | None:
    if path is None:
        return None
    return open_checkpoint(path) if is_checkpoint(path) else _newest_readable(RunFolder(path))


def _newest_readable(folder: RunFolder) -> StoredCheckpoint | None:
    for step in reversed(folder.checkpoint_steps()):
        with suppress(CheckpointError):
            return open_checkpoint(folder.checkpoint(step))
    return None


def _pin(recipe: Recipe, saved: Recipe) -> Recipe:
    """Take over the commits that were recorded for the same hub model and datasets."""
    old, new = flatten(saved.to_dict()), flatten(recipe.to_dict())
    places = {"model.revision": "model.from", "tokenizer_revision": "tokenizer"}
    other = "teacher" if recipe.objective.teacher else "reference"
    places["objective.revision"] = f"objective.{other}"
    places |= {f"{key.removesuffix('hub')}revision": key for key in new if key.endswith(".hub")}
    pins = {
        key: old.get(key)
        for key, place in places.items()
        if new[key] is None and new[place] is not None and old.get(place) == new[place]
    }
    if recipe.model.vocab_size is None and saved.tokenizer and is_gone(saved.tokenizer):
        pins["model.vocab_size"] = saved.model.vocab_size
    return recipe.with_overrides(pins)


def _load_tokenizer(recipe: Recipe, saved: StoredCheckpoint | None) -> Tokenizer:
    name = recipe.tokenizer or "bytes"
    if saved and saved.recipe.tokenizer == name and is_gone(name):
        return load_tokenizer(str(saved.path.parents[1] / "tokenizer"))
    if recipe.tokenizer_revision and not is_hub_id(name):
        raise RecipeError(f"tokenizer_revision applies only to a hub id, and not to {name}.")
    return recipe_tokenizer(recipe)


def _tell_of_misreading(tokenizer: Tokenizer, saved: StoredCheckpoint | None) -> None:
    with suppress(InputError):  # Damage is for the checksums to find.
        if saved and load_tokenizer(saved.path / "tokenizer").cache_key != tokenizer.cache_key:
            warn(
                "This run began with a tokenizer that lacked some of the added tokens or settings "
                "in its files. It can go on only if that changed none of its data's tokens. "
                "Otherwise it was trained on wrong tokens, and should be started again."
            )


def _lora_rows(
    recipe: Recipe,
    tokenizer: Tokenizer,
    corpus: Corpus,
    base: StoredModel,
    saved: StoredCheckpoint | None,
) -> list[int]:
    """A run keeps the rows that it began with, or whose optimizer state it takes over."""
    if not saved and recipe.model.carry.optimizer and base.checkpoint:
        saved = open_checkpoint(base.checkpoint)
    if saved and saved.recipe.lora:
        return saved.recipe.lora.row_ids
    return rows_to_train(recipe, tokenizer, corpus, base)


def _check_extras(recipe: Recipe) -> None:
    if recipe.float8:
        require("torchao", extra="float8", purpose="float8")
    if recipe.lora and recipe.lora.base == "nf4":
        require("torchao", extra="nf4", purpose="lora.base: nf4")
    for tracker in ("tensorboard", "wandb"):
        if getattr(recipe.logging, tracker):
            require(tracker, extra=tracker, purpose=f"logging.{tracker}")
    if recipe.logging.otel:
        require("opentelemetry.exporter.otlp.proto.http", extra="otel", purpose="logging.otel")


def _check_vocabulary(recipe: Recipe, shape: Shape, tokenizer: Tokenizer) -> None:
    needed = max(tokenizer.vocab_size, (recipe.data.eos_id or 0) + 1)
    if needed > shape.vocab_size:
        raise RecipeError(
            f"model.vocab_size is {shape.vocab_size}, but the tokenizer {recipe.tokenizer} and its "
            f"end-of-document id need {needed}. Use the model's own tokenizer, or a larger size."
        )
    if recipe.lora and max(recipe.lora.row_ids, default=0) >= shape.vocab_size:
        raise RecipeError(f"lora.rows must be ids below model.vocab_size, {shape.vocab_size}.")


def _check_row_lengths(prepared: ResolvedRun) -> None:
    """Examples are fitted to `data.seq_len` once, so a stage's length applies only to text."""
    data, corpus = prepared.recipe.data, prepared.corpus
    stages = prepared.timeline.stages
    for before, reading in pairwise([stages.before, *stages.readings]):
        shares = corpus.shares(data, reading.weights, reading.seq_len)
        read = [name for name, share in shares.items() if share]
        examples = [name for name in read if not isinstance(corpus.sources[name], TokenSource)]
        stage = f"stages: from step {reading.first_step}, seq_len is {reading.seq_len}"
        if examples and reading.seq_len < data.seq_len:
            raise RecipeError(
                f"{stage}, but the examples of '{examples[0]}' may have data.seq_len "
                f"({data.seq_len}) tokens. Give that source weight 0 there, or a longer seq_len."
            )
        if examples == read and reading.seq_len not in (before.seq_len, data.seq_len):
            raise RecipeError(
                f"{stage}, which applies to text, and that stage reads only examples. "
                "Their limit is data.seq_len."
            )


def _check_steps_left(recipe: Recipe, base: StoredModel, steps: int) -> None:
    if recipe.model.carry.step and base.checkpoint:
        earlier = open_checkpoint(base.checkpoint)
        if earlier.step >= steps:
            raise RecipeError(
                f"model.carry.step: {earlier.path} is at step {earlier.step}, so a run of "
                f"{steps} steps has nothing left. Give a greater length."
            )


def _check_carry(recipe: Recipe, base: StoredModel) -> None:
    carry, gossip = recipe.model.carry, recipe.gossip
    if carry == Carry():
        return
    if base.checkpoint is None:
        raise RecipeError(
            f"model.carry needs a treadle run or checkpoint, and {base.name} has only weights."
        )
    earlier = open_checkpoint(base.checkpoint).recipe.identity()
    needs = {
        "optimizer": (
            *("optimizer.name", "gossip.workers", "model.vocab_size", "special_tokens"),
            *("diloco.workers", "diloco.outer_momentum", "diloco.bits", "diloco.density"),
            *("gossip.bits", "gossip.density", "optimizer.momentum_warmup_steps"),
            *(["gossip.topology"] if gossip and not gossip.compression.is_exact else []),
            *("lora.rank", "lora.alpha", "lora.filter"),
            *(["lora.rows"] if recipe.lora and recipe.lora.rows != "auto" else []),
        ),
        "data": ("data.seq_len",),
    }
    for carried, keys in needs.items():
        if not getattr(carry, carried):
            continue
        for key in keys:
            if (then := earlier.get(key)) != (now := recipe.identity().get(key)):
                then, now = ("none" if value is None else value for value in (then, now))
                raise RecipeError(
                    f"model.carry.{carried} needs the same {key} as {base.name}, which has "
                    f"{then}; this recipe has {now}. Make them agree, or go on without "
                    f"model.carry.{carried}."
                )
