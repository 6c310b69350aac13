"""Writing a mixture that changed on resume into the recipe, so that it still tells the run."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from treadle.checkpoint.reader import StoredCheckpoint
from treadle.data.order.stages import Stages
from treadle.planning.preflight import ResolvedRun
from treadle.planning.resolve import count_steps
from treadle.recipe.schema import Recipe
from treadle.sections.fields import Section

Weights = Mapping[str, float]


def as_continued(prepared: ResolvedRun, checkpoint: StoredCheckpoint | None) -> ResolvedRun:
    """The run with a recipe that reads as `checkpoint` did, and from there on as was asked."""
    if checkpoint is None:
        return prepared
    return replace(prepared, recipe=Continuation(checkpoint, prepared).recipe())


class Continuation:
    """The mixtures of a checkpoint's run, and of the recipe that goes on from it."""

    def __init__(self, checkpoint: StoredCheckpoint, prepared: ResolvedRun) -> None:
        self._step, self._prepared, self._saved = checkpoint.step, prepared, checkpoint.recipe
        self._old = Stages(self._saved, checkpoint.manifest.steps)
        self._new = prepared.timeline.stages
        layouts = checkpoint.manifest.stream["layouts"]
        self._sizes = {name: float(layout["rows"]) for name, layout in layouts.items()}
        self._sizes |= {name: float(len(rows)) for name, rows in prepared.corpus.sources.items()}

    def changed_weights(self) -> dict[str, tuple[float, float]]:
        """By source, its weight at the checkpoint and the one that is asked for now."""
        if not self._can_record():
            return {}
        asked = self._prepared.recipe
        own = [stage for stage in asked.stages if not stage.recorded]
        unrecorded = Stages(asked.model_copy(update={"stages": own}), self._new.steps)
        stated = self._weights(unrecorded, self._step)
        # An override of the saved recipe counts for more than the records in it.
        overridden = {name: stated.get(name, 0.0) for name in self._differences(0)}
        now = {**self._weights(self._new, self._step), **overridden}
        return _differing(self._weights(self._old, self._step), now)

    def ignored_weights(self) -> list[str]:
        """Changes to weights that one of the user's stages has replaced since."""
        if not self._can_record():
            return []
        begun = self._new.stated_until(self._step)
        replaced = {name for _, stage in begun for name in stage.weights or ()}
        records = [stage.weights or {} for stage in self._saved.stages if stage.recorded]
        return [
            f"data.sources.{name}.weight was {was}, now {now}, but a stage has replaced it"
            for name, (was, now) in self._differences(0).items()
            if name in replaced and not any(record.get(name) == now for record in records)
        ]

    def recipe(self) -> Recipe:
        asked, old, new, step = self._prepared.recipe, self._old, self._new, self._step
        starts = {0, *(each.first_step for each in (*old.readings, *new.readings))}
        if not self._can_record() or not any(self._differences(at) for at in starts if at <= step):
            return asked
        weights = self._weights(old, 0)
        sources = {
            name: _dumped(spec) | {"weight": weights.get(name, 0.0)}
            for name, spec in (self._saved.data.sources | asked.data.sources).items()
        }
        records = {first: s.weights for first, s in old.placed if s.recorded and first <= step}
        records |= {first: s.weights for first, s in new.placed if s.recorded and first > step}
        if changed := {name: now for name, (_, now) in self.changed_weights().items()}:
            records[step + 1] = (records.get(step + 1) or {}) | changed
        placed = [
            (at, {"from_step": at, "weights": w, "recorded": True}) for at, w in records.items()
        ]
        placed += [(first, _dumped(stage)) for first, stage in new.placed if not stage.recorded]
        stages = [stage for _, stage in sorted(placed, key=lambda each: each[0])]
        recipe = asked.with_overrides({"data.sources": sources, "stages": stages})
        if recipe.train.epochs and not self._has_the_same_length(recipe):
            return recipe.with_overrides({"train.steps": new.steps})
        return recipe

    def _can_record(self) -> bool:
        saved, asked = self._saved.data, self._prepared.recipe.data
        if self._old.stated_until(self._step) != self._new.stated_until(self._step):
            return False
        if asked.weights is None and saved.sources.keys() != asked.sources.keys():
            return False
        # Sizes, which stand in for absent weights, are counts of rows.
        return asked.weights_count == "tokens" or None not in (saved.weights, asked.weights)

    def _has_the_same_length(self, recipe: Recipe) -> bool:
        corpus = self._prepared.corpus
        is_open = recipe.data.sources.keys() == corpus.sources.keys()
        return is_open and count_steps(recipe, corpus) == self._new.steps

    def _differences(self, step: int) -> dict[str, tuple[float, float]]:
        return _differing(self._weights(self._old, step), self._weights(self._new, step))

    def _weights(self, stages: Stages, step: int) -> Weights:
        """At step 0, those before any stage."""
        recipe = self._saved if stages is self._old else self._prepared.recipe
        sizes = {name: self._sizes.get(name, 0.0) for name in recipe.data.sources}
        return (stages.at(step) if step else stages.before).weights or sizes


def _differing(was: Weights, now: Weights) -> dict[str, tuple[float, float]]:
    pairs = {name: (was.get(name, 0.0), now.get(name, 0.0)) for name in {**was, **now}}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _dumped(section: Section) -> dict[str, Any]:
    return section.model_dump(mode="json", by_alias=True)
